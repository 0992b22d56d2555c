"""Runs a model over data: training, scoring and predicting."""
