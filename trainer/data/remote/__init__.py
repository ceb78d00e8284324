"""Reads data from object stores and web servers, through fsspec."""

from trainer.data.remote.file import RemoteFile

__all__ = ["RemoteFile"]
