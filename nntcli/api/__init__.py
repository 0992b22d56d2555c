"""What the commands do, for Python programs too."""
