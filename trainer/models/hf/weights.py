"""Reads pretrained weights a few rows at a time, so that a rank loads only its share."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trainer.config.schema.model import HFModelConfig
from trainer.data import cache, files, hub
from trainer.data.progress import ProgressBar
from trainer.models.hf.conversion import as_in_memory
from trainer.models.hf.stored import LazyTensor, dequantised, in_file, quantisation_of
from trainer.utils.errors import Unavailable

_ROWS = 4096
_HOW_IT_WAS_SAVED = ("_name_or_path", "transformers_version", "torch_dtype", "dtype", "use_cache")
_PICKLED = "pytorch_model*"


class PretrainedWeights:
    """Reads rows of pretrained weights from safetensors files. It is a model's `stored_rows`."""

    def __init__(self, folder: Path, model: Any) -> None:
        """Builds the reader for `model`, and loads the model's buffers."""
        state = model.state_dict(keep_vars=True)
        found: dict[Tensor, LazyTensor] = {}
        stored = _stored(folder, model)
        for name, tensor in state.items():
            if name in stored and stored[name].shape == tensor.shape:
                found.setdefault(tensor, stored[name])
        for buffer in filter(found.__contains__, model.buffers()):
            buffer.copy_(found[buffer].whole())
        self._tensors = {name: found[p] for name, p in model.named_parameters() if p in found}
        # The parameters that the files have no values for, in the model's shape.
        self.lacking = [name for name, p in model.named_parameters() if p not in found]

    def __deepcopy__(self, memo: dict[int, Any]) -> "PretrainedWeights":
        return self  # A copy of a model reads the same files.

    def __call__(self, name: str, first: int, last: int) -> Tensor | None:
        tensor = self._tensors.get(plain_name(name))
        return tensor.rows(first, last) if tensor else None


def plain_name(name: str) -> str:
    """A parameter's name without the wrappers that peft has put around its module."""
    return name.replace(".base_layer", "")


def head_names(model: Any) -> set[str]:
    """The names of the parameters that serve one task, and that a base model's files may lack."""
    body = set(model.base_model.parameters())
    if hasattr(model.base_model, "get_classifier"):  # A model of timm has its head inside.
        heads = tree_leaves(model.base_model.get_classifier())
        body -= set(nn.ModuleList(heads).parameters())
    return {name for name, p in model.named_parameters() if p not in body or "pooler." in name}


def weights_folder(config: HFModelConfig) -> Path:
    """The local folder with the model's weights: safetensors, or else pickled ones."""
    folder = hub.folder("model.path", config.path, config.revision, hub.WEIGHTS)
    if not any(folder.glob("*.safetensors")):
        folder = hub.folder("model.path", config.path, config.revision, (_PICKLED,))
        if not any(folder.glob(_PICKLED)):
            raise Unavailable(f"model.path={config.path} has no file of weights")
    return folder


def weight_files(config: HFModelConfig) -> list[Path]:
    """The files that hold the model's tensors."""
    folder = weights_folder(config)
    return safetensors_in(folder) or sorted(folder.glob(f"{_PICKLED}.bin"))


def digest(config: HFModelConfig) -> str:
    """A hash of the model's tensors and `config.json`. Each file is read once, by one rank."""
    found = weight_files(config)

    def hash_tensors(number: int, _: Path, progress: ProgressBar) -> dict[str, Any]:
        hashes = {}
        for key, tensor in tensors_in(found[number]):
            content = tensor.contiguous().flatten().view(torch.uint8).numpy().data
            hashes[key] = (
                f"{tensor.dtype} {list(tensor.shape)} {xxhash.xxh3_128_hexdigest(content)}"
            )
            progress.advance(tensor.nbytes)
        return {"hashes": hashes}

    entries = [cache.entry(None, "weights", files.stamp(file)) for file in found]
    sizes = [files.stat(file).st_size for file in found]
    parts = cache.build(entries, sizes, hash_tensors, f"reading {config.path}", lambda: None)
    hashes = sorted(item for _, summary in parts for item in summary["hashes"].items())
    folder = hub.original("model.path", config.path, config.revision, hub.DESCRIPTIONS)
    stored = json.loads((folder / "config.json").read_bytes())
    settings = {key: value for key, value in stored.items() if key not in _HOW_IT_WAS_SAVED}
    return xxhash.xxh3_128_hexdigest(json.dumps([hashes, settings], sort_keys=True).encode())


def tensors_in(file: Path) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor of a file of weights, with its name."""
    if file.suffix != ".safetensors":
        yield from torch.load(file, "cpu", weights_only=True).items()
        return
    for key, tensor in in_file(file).items():
        yield key, tensor.whole()


def shapes_in(file: Path) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor in a file of weights."""
    tensors: Any = in_file(file).items() if file.suffix == ".safetensors" else tensors_in(file)
    return {key: tuple(tensor.shape) for key, tensor in tensors}


def ties_differ(folder: Path, model: Any) -> bool:
    """Whether the files hold other values for the head than for its tied embedding."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    names = [name for name, p in model.named_parameters(remove_duplicate=False) if p is head]
    stored = _stored(folder, model) if len(names) > 1 else {}
    if len(tensors := [stored[name] for name in names if name in stored]) < 2:
        return False
    for first in range(0, length := tensors[0].length, _ROWS):
        ends = (tensors[0], tensors[-1])
        if not torch.equal(*(one.rows(first, min(length, first + _ROWS)).float() for one in ends)):
            return True
    return False


def _stored(folder: Path, model: Any) -> dict[str, LazyTensor]:
    """The tensors of the files, as the model has them."""
    tensors = {key: one for file in safetensors_in(folder) for key, one in in_file(file).items()}
    return as_in_memory(model, dequantised(tensors, quantisation_of(model.config)))


def safetensors_in(folder: Path) -> list[Path]:
    """The model's files in `folder` that can be read by rows."""
    single = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single] if single.exists() else []
    return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
