"""A run's checkpoints: which exist, committing a new one, and pruning old ones."""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from trainer.checkpoint.format import MANIFEST, Manifest, Saved, first_cause
from trainer.checkpoint.shards import Pieces, SavePlanner, as_pieces
from trainer.errors import FatalError, InputError
from trainer.run.files import sync_folder, write_atomically
from trainer.world import World

_UNFINISHED = ".unfinished_"


class CheckpointStore:
    def __init__(self, path: Path) -> None:
        self.path = path

    def steps(self) -> list[int]:
        names = [entry.name for entry in self.path.iterdir()] if self.path.is_dir() else []
        return sorted(int(m[1]) for name in names if (m := re.fullmatch(r"step_(\d{8,})", name)))

    def folder(self, step: int) -> Path:
        return self.path / f"step_{step:08d}"

    def open(self, step: int | None = None) -> Saved:
        """The checkpoint of `step`, or the newest."""
        steps = self.steps()
        if not steps:
            raise InputError(f"{self.path} holds no checkpoint")
        if step is not None and step not in steps:
            raise InputError(f"{self.path} has no step {step}, only {', '.join(map(str, steps))}")
        return Saved(self.folder(step or steps[-1]))

    def save(self, state: dict[str, Any], manifest: Manifest, world: World) -> None:
        """Writes under another name and renames, so a `step_` folder is always whole."""
        tensors = as_pieces(state)
        step = manifest.progress.step
        _require_finite({k: v for k, v in state.items() if isinstance(v, Pieces)}, step, world)
        final = self.folder(step)
        unfinished = final.with_name(_UNFINISHED + final.name)
        if world.rank == 0:
            for leftover in self.path.glob(f"{_UNFINISHED}*"):
                shutil.rmtree(leftover)
        values = world.gather({key: value for key, value in state.items() if key not in tensors})
        try:
            dcp.save(
                tensors,
                checkpoint_id=unfinished,
                planner=SavePlanner(),
                process_group=world.control,
            )
        except dcp.CheckpointException as error:
            raise OSError(f"cannot write {final}: {first_cause(error)}") from None
        if world.rank == 0:
            merged = {key: value for part in values for key, value in part.items()}
            write_atomically(unfinished / MANIFEST, replace(manifest, values=merged).to_json())
            unfinished.rename(final)
            sync_folder(self.path)

    def prune(self, keep: int) -> None:
        for step in self.steps()[:-keep]:
            folder = self.folder(step)
            shutil.rmtree(folder.rename(folder.with_name(_UNFINISHED + folder.name)))


def _require_finite(tensors: dict[str, Pieces], step: int, world: World) -> None:
    """A finite gradient can still overflow in the optimizer. Masks may hold minus infinity."""
    broken = next((k for k, p in tensors.items() if any(map(_is_broken, p.views.values()))), None)
    for key in filter(None, world.gather(broken)):
        raise FatalError(
            f"{key} is not finite after step {step}, so that step was not saved; "
            "lower optimizer.lr and start again from the last checkpoint"
        )


def _is_broken(tensor: Tensor) -> bool:
    return bool((tensor.isnan() | tensor.isposinf()).any()) if tensor.is_floating_point() else False
