"""Reads DCP's `.metadata`, a pickle, without letting it run code."""

import io
import pathlib
import pickle
from typing import Any

import torch
from torch.distributed.checkpoint import Metadata

_ALLOWED = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED.get(module, ()):
            return super().find_class(module, name)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":
            return pathlib.PurePosixPath
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which DCP never writes")


def parse(raw: bytes) -> Metadata:
    metadata = _Unpickler(io.BytesIO(raw)).load()
    if not isinstance(metadata, Metadata):
        raise pickle.UnpicklingError("it is not DCP metadata")
    return metadata
