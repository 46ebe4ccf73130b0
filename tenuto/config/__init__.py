"""Turning YAML recipes into a checked `Config`."""
