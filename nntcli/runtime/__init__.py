"""Loads and runs executables. It knows nothing of models, ops or the compiler."""
