"""One file per model family or job."""
