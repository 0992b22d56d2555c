"""The C interface of an exported model, and the file handling that it needs."""
