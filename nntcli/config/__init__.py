"""INI, YAML and overrides into a ModelSpec. Every value knows its file and line."""
