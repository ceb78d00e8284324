"""Turns text, records and token files into samples."""
