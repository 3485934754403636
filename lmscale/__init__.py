"""Language-model scaling and few-shot experiments in JAX."""
