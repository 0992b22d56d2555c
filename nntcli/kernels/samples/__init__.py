"""Reading a batch of samples from a file."""
