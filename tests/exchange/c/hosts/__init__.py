"""An exported object must never harm the program that it is linked into, nor lose weights."""
