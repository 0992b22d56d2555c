"""The optimizers' step."""
