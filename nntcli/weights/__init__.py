"""Where a weight comes from and where it goes. Files are read and written in pieces."""
