"""The job that scores finished models."""
