"""Turns one attached object's state into tensors and JSON, and loads it again."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from trainer.checkpoint.format import CALLBACKS, MODEL, OPTIMIZER, aliases
from trainer.checkpoint.saved import SavedState
from trainer.utils.errors import FatalError, InputError, brief
from trainer.utils.nested import Flat, Unstorable, describe, rebuild

_OTHER_WEIGHTS = "weights."
_TREE = "@tree"
# Their `state_dict` is not what a rank holds.
_ENGINES = {"FullyShardedDataParallel": "FSDP1", "DeepSpeedEngine": "DeepSpeed"}


class RankView:
    """A saved state, with a rank's own entries, those under `own`, in place of rank 0's."""

    def __init__(self, saved: SavedState, own: str) -> None:
        self.name = saved.name
        self.keys = {
            key.removeprefix(own): key
            for key in (*saved.tensors, *saved.values)
            if key.startswith(own)
        }
        renamed = self.keys.items()
        self.values = saved.values | {k: saved.values[v] for k, v in renamed if v in saved.values}
        self.tensors = saved.tensors | {
            k: saved.tensors[v] for k, v in renamed if v in saved.tensors
        }


class Attached:
    """An object with `state_dict` and `load_state_dict`.

    Its weights are stored by name and read in place. All else is stored as a tree.
    """

    def __init__(self, name: str, given: Any, weights_prefix: str, owned: set[int]) -> None:
        """`owned` has the ids of the parameters of all attached modules."""
        if not all(callable(getattr(given, m, None)) for m in ("state_dict", "load_state_dict")):
            raise InputError(
                f"attach({name}=...) needs an object with state_dict and load_state_dict, "
                f"not a {type(given).__name__}"
            )
        self.name = name
        self.object = given = _unwrapped(name, given)
        self.is_module = isinstance(given, nn.Module)
        self.kind = "module" if self.is_module else type(given).__name__
        self.weights_prefix = weights_prefix
        self._prefix = f"{OPTIMIZER if isinstance(given, Optimizer) else CALLBACKS}{name}."
        self._owned = owned
        self._ties = aliases(given) if self.is_module else {}
        # What `prepare` has laid out for the reader to fill.
        self._tree: Any = None
        self._tensors: Flat = {}
        self._module_state: dict[str, Any] = {}

    @property
    def aliases(self) -> dict[str, str]:
        """The other names of its tied weights, as an export has them."""
        if not self.weights_prefix.startswith(MODEL):
            return {}
        own = self.weights_prefix.removeprefix(MODEL)
        return {own + _plain(name): own + _plain(first) for name, first in self._ties.items()}

    @property
    def parameters(self) -> list[Tensor]:
        """Those of a module or of an optimizer."""
        if isinstance(self.object, Optimizer):
            return [one for group in self.object.param_groups for one in group["params"]]
        return list(self.object.parameters()) if self.is_module else []

    @functools.cached_property
    def buffer_keys(self) -> set[str]:
        """The keys of a module's buffers."""
        buffers = self.object.named_buffers() if self.is_module else ()
        return {self.weights_prefix + _plain(name) for name, _ in buffers}

    def flatten(self) -> Flat:
        """Its state by key. The tensors are not copied."""
        weights, rest = self._split(self._state_dict())
        tensors: list[Tensor] = []
        with self._naming("cannot store"):
            tree = describe(rest, tensors, detach=True)
            places = [_place(tensor) for tensor in (*tensors, *weights.values())]
        numbered = {f"{self._prefix}@{n}": tensor for n, tensor in enumerate(tensors)}
        return weights | numbered | {self._prefix + _TREE: [tree, places[: len(tensors)]]}

    def _state_dict(self) -> Any:
        with self._naming("cannot get the state of"):
            return self.object.state_dict()

    def _split(self, state: Any) -> tuple[Flat, Any]:
        """Its weights by key, and the rest. An optimizer's are those that no module has."""
        if not self.is_module:
            loose = [(n, p) for n, p in enumerate(self.parameters) if id(p) not in self._owned]
            return {f"{self.weights_prefix}{n}": one.detach() for n, one in loose}, state
        weights = {
            self.weights_prefix + _plain(name): value
            for name, value in state.items()
            if _is_weight(name, value) and name not in self._ties
        }
        return weights, {
            name: value for name, value in state.items() if not _is_weight(name, value)
        }

    def prepare(self, stored: RankView, device: torch.device, mesh: Any, is_first: bool) -> Flat:
        """Returns the tensors to read `stored` into. Only rank 0, `is_first`, has every key."""
        self._module_state = self._state_dict() if self.is_module else {}
        weights, _ = self._split(self._module_state)
        theirs = {key for key in stored.tensors if key.startswith(self.weights_prefix)}
        for key in sorted(weights.keys() | (theirs if is_first else set())):
            here = list(weights[key].shape) if key in weights else "absent"
            there = list(stored.tensors[key][0]) if key in theirs else "absent"
            if here != there:
                raise InputError(
                    f"{self.name} does not fit {stored.name}: "
                    f"{key.removeprefix(self.weights_prefix)} is {here} here and {there} there"
                )
        self._tree, places = stored.values[self._prefix + _TREE]
        like = self._parameters_by_state()
        self._tensors = {
            f"@{n}": _empty(
                *stored.tensors[f"{self._prefix}@{n}"], place, like.get(n), device, mesh
            )
            for n, place in enumerate(places)
        }
        return weights | {self._prefix + key: tensor for key, tensor in self._tensors.items()}

    def _parameters_by_state(self) -> dict[int, Tensor]:
        """For an optimizer: the parameter to which each of the tree's tensors belongs."""
        if not isinstance(self.object, Optimizer):
            return {}
        states = dict(dict(self._tree["dict"]).get("state", {"dict": []})["dict"])
        return {
            value["tensor"]: parameter
            for number, parameter in enumerate(self.parameters)
            for _, value in states.get(number, {}).get("dict", [])
            if isinstance(value, dict) and "tensor" in value
        }

    def load(self, source: str) -> None:
        """Gives the object what has been read from `source`. It may be called again."""
        state = rebuild(self._tree, self._tensors)
        with self._naming(f"{source} does not fit"):
            if self.is_module:
                self._module_state.update(state)
                # The names have been checked, and quantised layers list more than they load.
                is_plain = type(self.object).load_state_dict is nn.Module.load_state_dict
                self.object.load_state_dict(self._module_state, *[False] * is_plain)
            else:
                self.object.load_state_dict(state)
        if isinstance(self.object, Optimizer):
            self._keep_precision(state.get("state", {}))

    def _keep_precision(self, states: dict[int, dict[str, Any]]) -> None:
        """torch's `load_state_dict` casts all state to the type of its parameter."""
        for number, parameter in enumerate(self.parameters):
            for key, value in states.get(number, {}).items():
                loaded = self.object.state[parameter].get(key)
                is_tensor = isinstance(value, Tensor) and isinstance(loaded, Tensor)
                if is_tensor and loaded.dtype != value.dtype:
                    self.object.state[parameter][key] = value.to(loaded.device)

    def finish_loading(self) -> None:
        """Frees what has been read."""
        self._tensors = {}
        self._module_state = {}

    @contextlib.contextmanager
    def _naming(self, what: str) -> Iterator[None]:
        try:
            yield
        except Unstorable as error:
            raise InputError(f"{what} {self.name}: it holds {error.what}") from None
        except (FatalError, OSError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:
            raise InputError(f"{what} {self.name}: {brief(error)}") from error


def attach_all(objects: dict[str, Any]) -> list[Attached]:
    """Wraps each object. An export has the module `model`, or without one all modules."""
    modules = {name: one for name, one in objects.items() if isinstance(one, nn.Module)}
    owned = {id(parameter) for module in modules.values() for parameter in module.parameters()}

    def prefix(name: str) -> str:
        if name in modules and (name == "model" or len(modules) == 1):
            return MODEL
        return f"{MODEL if name in modules and 'model' not in modules else _OTHER_WEIGHTS}{name}."

    return [Attached(name, one, prefix(name), owned) for name, one in objects.items()]


def is_sharded(tensor: Any) -> bool:
    """Whether it is a DTensor. Importing that class would take half a second."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def _unwrapped(name: str, given: Any) -> Any:
    if not isinstance(given, nn.Module):
        return given
    kinds = {kind.__name__ for module in given.modules() for kind in type(module).__mro__}
    for kind in kinds & _ENGINES.keys():
        raise InputError(f"attach cannot restore {name} under {_ENGINES[kind]}; use DDP or FSDP2")
    if isinstance(given, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(name, given.module)
    return _unwrapped(name, given._orig_mod) if "_orig_mod" in given._modules else given


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _is_weight(name: str, value: Any) -> bool:
    return isinstance(value, Tensor) and not name.endswith("_extra_state")


def _place(tensor: Any) -> Any:
    """The type of a tensor's device, or of a DTensor the dimension that each mesh axis shards."""
    if is_sharded(tensor):
        placements = tensor.placements
        if any(placement.is_partial() for placement in placements):
            raise Unstorable("a DTensor that is a partial sum")
        if tensor.device_mesh.size() != torch.distributed.get_world_size():
            raise Unstorable("a DTensor whose mesh leaves out some ranks")
        return [getattr(placement, "dim", None) for placement in placements]
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise Unstorable("a tensor that has no values yet")
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise Unstorable("a sparse or quantised tensor")
    if is_traceable_wrapper_subclass(tensor):
        raise Unstorable(f"a {type(tensor).__name__}")
    return tensor.device.type


def _empty(
    shape: torch.Size, dtype: torch.dtype, place: Any, like: Any, device: torch.device, mesh: Any
) -> Tensor:
    """A tensor to read into. An optimizer's state is laid out `like` its parameter."""
    if like is not None and like.shape == shape and place != "cpu":
        return torch.empty_like(like, dtype=dtype)
    if isinstance(place, list) and mesh:
        sharded = sys.modules["torch.distributed.tensor"]
        placements = [sharded.Replicate() if dim is None else sharded.Shard(dim) for dim in place]
        return sharded.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)
    return torch.empty(shape, dtype=dtype, device="cpu" if place == "cpu" else device)
