"""Reads data from object stores and web servers, through fsspec."""
