"""KagNet: answering multiple-choice questions with paths from a knowledge graph."""
