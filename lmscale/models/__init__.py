"""The one transformer, described by its settings."""
