"""Data files: opening and checking them, and reading batches into a planned step."""
