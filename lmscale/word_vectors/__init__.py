"""word2vec, GloVe and fastText."""
