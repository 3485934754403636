"""One module per loss: how text becomes a batch, and the loss on it."""
