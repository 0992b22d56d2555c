"""The sums of batch normalization."""
