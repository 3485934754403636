"""The one train step and the one loop, with optimizers, schedules and checkpoints."""
