"""Reads INI or YAML files and `--set` options into a ModelSpec, with the origin of every value."""
