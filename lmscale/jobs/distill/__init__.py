"""The job that distils."""
