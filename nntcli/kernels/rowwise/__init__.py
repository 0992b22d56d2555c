"""Softmax and other functions of a whole row."""
