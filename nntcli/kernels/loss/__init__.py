"""Cross entropy from class numbers."""
