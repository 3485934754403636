"""The job that fine-tunes."""
