"""In-context evaluation: tasks and prompts on one side, scoring and decoding on the other."""
