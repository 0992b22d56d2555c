"""Exports a model as an object file for C programs, with its header and its weights."""
