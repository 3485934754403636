"""The jobs of RLHF: each stage, and the chain of them."""
