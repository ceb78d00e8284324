"""Reads pretrained weights a few rows at a time, so that a rank loads only its share."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trainer.config.schema.model import HFModelConfig
from trainer.data import cache, files, hub
from trainer.data.progress import ProgressBar
from trainer.utils import extras
from trainer.utils.errors import InputError, Unavailable

_ROWS = 4096
_HOW_IT_WAS_SAVED = ("_name_or_path", "transformers_version", "torch_dtype", "dtype", "use_cache")
_PICKLED = "pytorch_model*"


class _StoredTensor(NamedTuple):
    file: Path
    shape: tuple[int, ...]


class PretrainedWeights:
    """Reads rows of pretrained weights from safetensors files. It is a model's `stored_rows`."""

    def __init__(self, locations: dict[str, tuple[Path, str]]) -> None:
        self._locations = locations

    @classmethod
    def matching(cls, folder: Path, model: Any, may_lack: set[str]) -> "PretrainedWeights | None":
        """Builds the reader for `model`, and loads the model's buffers.

        It returns None unless the files hold each parameter, but for those that they `may_lack`,
        in the model's own shape.
        """
        stored = _stored(folder)
        state = model.state_dict(keep_vars=True)
        prefix = f"{model.base_model_prefix}."
        locations = dict[Tensor, tuple[Path, str]]()

        def locate(name: str, key: str) -> None:
            if name in state and key in stored and stored[key].shape == state[name].shape:
                locations.setdefault(state[name], (stored[key].file, key))

        for name in state:
            locate(name, name)
            locate(name, name.removeprefix(prefix))
        if any(parameter not in locations for parameter in model.parameters()):
            if (names := _names_in_memory(model, list(stored))) is None:
                return None
            for key, name in names.items():
                locate(name, key)
        named = dict(model.named_parameters())
        if not stored or any(
            not p.ndim or (p not in locations and name not in may_lack) for name, p in named.items()
        ):
            return None
        for buffer in filter(locations.__contains__, model.buffers()):
            file, key = locations[buffer]
            with _open(file) as tensors:
                buffer.copy_(tensors.get_tensor(key))
        return cls({name: locations[p] for name, p in named.items() if p in locations})

    def lacking(self, model: Any) -> list[str]:
        """The names of the parameters that the files have no values for."""
        return [name for name, _ in model.named_parameters() if name not in self._locations]

    def __call__(self, name: str, first: int, last: int) -> Tensor | None:
        if not (location := self._locations.get(plain_name(name))):
            return None
        file, key = location
        with _open(file) as tensors:
            return tensors.get_slice(key)[first:last].to(torch.float32)


def plain_name(name: str) -> str:
    """A parameter's name without the wrappers that peft has put around its module."""
    return name.replace(".base_layer", "")


def _names_in_memory(model: Any, keys: list[str]) -> dict[str, str] | None:
    """What `transformers` renames each stored tensor to. None if it has to convert any."""
    from transformers import conversion_mapping, core_model_loading

    rules = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    converters = [rule for rule in rules if rule not in renamings]
    state = model.state_dict()
    names = {}
    for key in keys:
        names[key], converter = core_model_loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        if converter:
            return None
    return names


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
    return _files(folder) or sorted(folder.glob(f"{_PICKLED}.bin"))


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
    with _open(file) as tensors:
        keys = tensors.keys()
    for key in keys:  # Opened anew, or all that has been read would stay in memory.
        with _open(file) as tensors:
            yield key, tensors.get_tensor(key)


def shapes_in(file: Path) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor in a file of weights."""
    if file.suffix != ".safetensors":
        return {key: tuple(tensor.shape) for key, tensor in tensors_in(file)}
    with _open(file) as tensors:
        return {key: tuple(tensors.get_slice(key).get_shape()) for key in tensors.keys()}  # noqa: SIM118


def ties_differ(folder: Path, model: Any) -> bool:
    """Whether the files hold other values for the head than for its tied embedding."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    stored = _stored(folder)
    prefix = f"{model.base_model_prefix}."
    names = [name for name, p in model.named_parameters(remove_duplicate=False) if p is head]
    keys = [key for name in names for key in {name, name.removeprefix(prefix)} if key in stored]
    if len(keys) < 2:
        return False
    weights = PretrainedWeights({key: (stored[key].file, key) for key in keys})
    for first in range(0, stored[keys[0]].shape[0], _ROWS):
        rows: list[Any] = [weights(key, first, first + _ROWS) for key in (keys[0], keys[-1])]
        if not torch.equal(*rows):
            return True
    return False


def _stored(folder: Path) -> dict[str, _StoredTensor]:
    """Each tensor's file and shape."""
    return {
        key: _StoredTensor(file, shape)
        for file in _files(folder)
        for key, shape in shapes_in(file).items()
    }


def _files(folder: Path) -> list[Path]:
    single = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single] if single.exists() else []
    return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})


def _open(file: Path) -> Any:
    safetensors = extras.require("safetensors", "model=hf")
    try:
        return safetensors.safe_open(file, "pt")
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{file} is missing, cut short or damaged: {error}") from None
