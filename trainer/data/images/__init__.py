"""Reads and decodes images."""
