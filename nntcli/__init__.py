"""Train neural networks on CPUs and small devices, from the command line."""

__version__ = "0.1.0"
