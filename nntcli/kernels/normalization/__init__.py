"""The column sums of batch and layer normalization."""
