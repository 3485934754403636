"""KagNet: reasoning over the paths of a knowledge graph."""
