"""What one checkpoint holds, and how it is read."""

import copy
import json
import warnings
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from trainer.checkpoint import metadata
from trainer.checkpoint.shards import LoadPlanner, as_pieces
from trainer.data import DataInfo
from trainer.errors import InputError

VERSION = 1
MANIFEST = "manifest.json"
MODEL = "model."
OPTIMIZER = "optimizer."
GROUPS = "groups."


@dataclass
class Progress:
    """The one global record. Everything else about a run's position derives from it."""

    step: int = 0
    samples: int = 0
    # Stream positions [start, stop) whose steps were not finite and changed nothing.
    skipped: list[list[int]] = field(default_factory=list)
    loss_scale: dict[str, float] | None = None


@dataclass
class Manifest:
    progress: Progress
    config: dict[str, Any]
    data: DataInfo
    # State that is not a tensor. DCP would pickle it.
    values: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps({"format": VERSION} | asdict(self), indent=1)

    @classmethod
    def from_json(cls, text: str) -> "Manifest":
        fields = json.loads(text)
        if fields["format"] > VERSION:
            raise InputError(
                f"the checkpoint has format {fields['format']}, and this Pitstop reads up to "
                f"{VERSION}; upgrade Pitstop"
            )
        progress, data = Progress(**fields["progress"]), DataInfo(**fields["data"])
        return cls(progress, fields["config"], data, fields["values"])


def optimizer_key(parameter: str, key: str) -> str:
    return f"{OPTIMIZER}{parameter}.{key}"


def model_state(model: nn.Module) -> dict[str, Any]:
    """The model's state by checkpoint key. A tied weight appears once, under its first name."""
    aliases = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(
        model.named_parameters()
    )
    return {
        MODEL + name: value for name, value in model.state_dict().items() if name not in aliases
    }


class Saved:
    """A committed checkpoint, open for reading. No method involves another rank."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.manifest = Manifest.from_json((path / MANIFEST).read_text())
            self._metadata = metadata.parse((path / ".metadata").read_bytes())
            self.tensors: dict[str, tuple[torch.Size, torch.dtype]] = {
                key: (item.size, item.properties.dtype)  # type: ignore[union-attr]
                for key, item in self._metadata.state_dict_metadata.items()
            }
        except InputError:
            raise
        except Exception as error:  # A damaged pickle can raise anything.
            raise self._damaged(error) from None
        self.values = self.manifest.values
        self._optimizer_keys = defaultdict(list)
        for key in (*self.tensors, *self.values):
            if key.startswith((OPTIMIZER, GROUPS)):
                owner, _, leaf = key.rpartition(".")
                self._optimizer_keys[owner].append(leaf)

    def optimizer_keys(self, owner: str, prefix: str = OPTIMIZER) -> list[str]:
        return self._optimizer_keys[prefix + owner]

    def weights_only(self) -> "Saved":
        view = copy.copy(self)
        view._optimizer_keys = defaultdict(list)
        return view

    def check_fits(self, model: nn.Module) -> None:
        """The config cannot tell that the user has edited their model's code."""
        stored: dict[str, Any] = dict.fromkeys(self.values, "a value")
        stored |= {key: list(shape) for key, (shape, _) in self.tensors.items()}
        live = {
            key: list(value.shape) if isinstance(value, Tensor) else "a value"
            for key, value in model_state(model).items()
        }
        for key in sorted(live.keys() | {key for key in stored if key.startswith(MODEL)}):
            if live.get(key) != stored.get(key):
                raise InputError(
                    f"the model does not fit {self.path}: {key.removeprefix(MODEL)} is "
                    f"{live.get(key, 'absent')} here and {stored.get(key, 'absent')} there"
                )

    def read(self, into: dict[str, Any]) -> None:
        """Fills the tensors among the values of `into`, in place."""
        reader, planner = _Reader(self.path, self._metadata), LoadPlanner()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message="torch.distributed is .*single process")
                dcp.load(as_pieces(into), storage_reader=reader, planner=planner, no_dist=True)
        except dcp.CheckpointException as error:
            raise self._damaged(first_cause(error)) from None

    def _damaged(self, cause: BaseException) -> InputError:
        reason = str(cause).partition("\n")[0] or type(cause).__name__
        return InputError(
            f"cannot read the checkpoint {self.path}: {reason}; move it away to use the one before"
        )


class _Reader(dcp.FileSystemReader):
    def __init__(self, path: Path, parsed: dcp.Metadata) -> None:
        super().__init__(path)
        self._parsed = parsed

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._parsed


def first_cause(error: dcp.CheckpointException) -> BaseException:
    """DCP wraps each rank's error in a class that `except Exception` does not catch."""
    return next(iter(error.failures.values()))[0]
