"""What a task gives a model and wants back: one module for each shape."""
