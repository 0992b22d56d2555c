"""Recognizes the layers that exporters spell out as several operators."""
