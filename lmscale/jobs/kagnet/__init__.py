"""The job that trains KagNet."""
