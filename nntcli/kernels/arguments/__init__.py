"""Checking and copying the arrays of a C program."""
