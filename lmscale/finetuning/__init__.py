"""Labelled data, the shapes of tasks, and their metrics."""
