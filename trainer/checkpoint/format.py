"""Defines the checkpoint format: file names, keys and the manifest. Snapshots share its keys."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
import xxhash
from torch import nn

from trainer.config import upgrade
from trainer.data import DataInfo
from trainer.utils.errors import InputError

MANIFEST = "manifest.json"
INDEX = "index.json"
DCP_METADATA = ".metadata"
MODEL = "model."
OPTIMIZER = "optimizer."
GROUPS = "groups."
AVERAGE = "average."
CALLBACKS = "callbacks."
ITERABLES = "iterables."
# The key of the value that names a LoRA model's frozen weights, if those are left out.
BASE = "base"
# The suffix of a second copy of a tensor. A snapshot keeps such a copy, so that each node has its
# own; a checkpoint does not.
SECOND_COPY = "..copy"
# The prefix of a key that marks a buffer whose shape has changed since the model was built.
RESIZED = "resized."
# How many bytes one checksum covers.
CHUNK = 4 << 20


class Damaged(InputError):
    """A checkpoint's file or a snapshot is missing, or is not what was written."""


class Age(NamedTuple):
    """Orders the states of a run. The greatest is the one to resume from."""

    rollbacks: int = 0
    step: int = 0


@dataclass
class Progress:
    """The one global record of how far a run has come.

    Everything else about the run's position derives from it.
    """

    step: int = 0
    samples: int = 0
    # Stream positions [start, stop) that changed nothing: not finite, or rolled back.
    skipped: list[list[int]] = field(default_factory=list)
    loss_scale: dict[str, float] | None = None
    # The first and the last step of the latest streak of steps that were not finite.
    not_finite: list[int] | None = None
    rollbacks: int = 0
    # The last step that had diverged when the run last rolled back.
    diverged_at: int = 0
    # What rollbacks have decided, as [step, samples]: after that step, so many are passed over.
    # The step may still lie ahead.
    jumps: list[list[int]] = field(default_factory=list)
    # How far each source of a mixture has come; see `trainer.data.formats.mixture`.
    mixture: dict[str, Any] | None = None
    # By the label of each streamed source, a place at or before its position; see
    # `trainer.data.streaming`.
    streams: dict[str, Any] = field(default_factory=dict)
    # For a fork: its parent's `id` and `dir`, and the `step` and `samples` at which it began.
    parent: dict[str, Any] | None = None
    # When a callback stopped the run at this step, as Unix time.
    stopped_at: float | None = None
    # Config keys by section that no command names: the run, or an upgrade, has chosen them.
    choices: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def age(self) -> Age:
        """How far the run has come, counting rollbacks first."""
        return Age(self.rollbacks, self.step)

    @property
    def streak(self) -> int:
        """How many steps in a row, up to this one, were not finite."""
        first, last = self.not_finite or (0, None)
        return self.step - first + 1 if last == self.step else 0

    def jumped(self, after: int, last: int) -> int:
        """How many samples are passed over between the ends of the steps `after` and `last`."""
        return sum(samples for step, samples in self.jumps if after <= step < last)


@dataclass
class Manifest:
    """The contents of `manifest.json`: all that a checkpoint holds besides its tensors."""

    progress: Progress
    config: dict[str, Any]
    data: DataInfo
    run_id: str
    # The evaluation of this very step, if there was one.
    scores: dict[str, float] = field(default_factory=dict)
    # The other names of tied weights, each with the name that is stored.
    aliases: dict[str, str] = field(default_factory=dict)
    # State that is not a tensor. DCP would pickle it.
    values: dict[str, Any] = field(default_factory=dict)
    # The checksums of the index, and of DCP's metadata if that was written.
    checksums: dict[str, str] = field(default_factory=dict)
    # The launch that wrote it, and the absolute path of that launch's run directory.
    launch: str = ""
    run_dir: str = ""
    # Whether an earlier release wrote it, and read its files by other rules than today's.
    is_upgraded: bool = False
    samples_may_differ: bool = False

    def encode(self) -> bytes:
        """Returns the manifest as JSON, with the format's version and a checksum of its own."""
        fields = json.loads(json.dumps(upgrade.stamp("checkpoint") | asdict(self)))
        return _sealed(fields)

    @classmethod
    def decode(cls, raw: bytes) -> "Manifest":
        """Parses a manifest.

        Raises `ValueError` unless `raw` is, byte for byte, what `encode` gave.
        """
        fields = json.loads(raw)
        if not isinstance(fields, dict) or not fields.pop("seal", None) or _sealed(fields) != raw:
            raise ValueError("it does not match its checksum")
        fields = upgrade.manifest(fields)
        progress = Progress(**fields.pop("progress"))
        return cls(progress, data=DataInfo(**fields.pop("data")), **fields)


def _sealed(fields: dict[str, Any]) -> bytes:
    """Returns `fields` as JSON, with their checksum added under the key `seal`."""
    seal = checksum(json.dumps(fields).encode())
    return json.dumps(fields | {"seal": seal}, indent=1).encode()


def checksum(data: Any) -> str:
    """Returns the XXH3 hash of a bytes-like object, in hex."""
    return xxhash.xxh3_64_hexdigest(data)


def dtype_named(name: str, key: str) -> torch.dtype:
    """Returns the `torch.dtype` that an index gives for the tensor `key`."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"{key} has the type {name}, which this torch lacks")
    return dtype


def optimizer_key(parameter: str, key: str) -> str:
    """Returns the checkpoint key of a parameter's optimizer state `key`, such as `exp_avg`."""
    return f"{OPTIMIZER}{parameter}.{key}"


def aliases(model: nn.Module) -> dict[str, str]:
    """Maps each further name of a tied weight to its first name, under which it is stored."""
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    with_duplicates = model.named_parameters(remove_duplicate=False)
    return {
        name: first_names[parameter]
        for name, parameter in with_duplicates
        if name != first_names[parameter]
    }


def model_state(model: nn.Module) -> dict[str, Any]:
    """Returns the model's state by checkpoint key.

    A tied weight appears once, under its first name.
    """
    tied = aliases(model)
    return {MODEL + name: value for name, value in model.state_dict().items() if name not in tied}
