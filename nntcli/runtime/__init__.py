"""Runs planned ops: the kernel cache, the threads and the Program."""
