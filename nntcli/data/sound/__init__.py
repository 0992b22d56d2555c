"""Folders of sound files as data sets."""
