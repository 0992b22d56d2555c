"""Reads CSV and similar tables as data sets. `samples.open_table` is the entry point.

A table goes through three cached stages: `layout` detects how the file is written, `parsing` turns
its cells into numbers, and `encoding` turns those into the model's inputs and labels. What is
learnt from the training rows is a `Recipe`, which is saved with the weights.
"""
