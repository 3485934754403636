"""Text sources, tokenizers, the token store and the streams read from it."""
