"""Turns the snapshot into a checkpoint when a restart may not get the run any further.

It needs neither the data nor the model, since those may be what has failed.
"""

import contextlib
import heapq
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from trainer.checkpoint.format import SECOND_COPY, Manifest, Progress
from trainer.checkpoint.owner import Owner
from trainer.checkpoint.saved import SavedState
from trainer.checkpoint.saver import AsyncSaver
from trainer.checkpoint.store import folder_name
from trainer.config.schema.placement import PlacementConfig
from trainer.config.secrets import public_tree
from trainer.distributed.world import World
from trainer.training.course import RunState
from trainer.training.recovery.newest import NewestState
from trainer.training.setup.scratch import Scratch
from trainer.training.supervision import Supervision
from trainer.utils.errors import (
    Diverged,
    InputError,
    Stale,
    Unavailable,
    using_storage,
    was_raised_between_steps,
)

# Each hang without progress doubles the patience, so this is after the second.
_WORRYING_PATIENCE = 4


class Salvage:
    """Saves from memory in a restart. All ranks use it together."""

    def __init__(self, start: NewestState) -> None:
        self._start = start
        self._supervision = start.supervision
        self._world = start.world
        self._scratch = Scratch(start.supervision.scratch)

    def prepare(self, config: PlacementConfig, state: RunState) -> None:
        """Leaves for later rounds what a manifest says of the run, and a snapshot does not."""
        if self._scratch and not self._world.local_rank:
            manifest = Manifest(Progress(), public_tree(config), state.info, "", {}, state.aliases)
            self._scratch.write("manifest", manifest)

    def save_if_wanted(self) -> None:
        """Saves if an earlier round has asked for that, or if the run keeps hanging."""
        wanted = self._scratch.has("wants_save")
        hangs = self._supervision.heartbeat.patience >= _WORRYING_PATIENCE
        if self._start.snapshot and self._world.any_rank(wanted or hangs):
            self._save()
        if wanted and not self._world.local_rank:
            self._scratch.mark("wants_save", False)

    @contextlib.contextmanager
    def saving_before_a_refusal(self) -> Iterator[None]:
        """Bad input in a restart ends the run, unless the node that has found it is a newcomer."""
        try:
            yield
        except InputError as error:
            finder = error.rank  # If it is set, all ranks have the error.
            if finder is None or not self._supervision.proven:
                raise
            if self._world.all_gather_object(self._supervision.has_trained)[finder]:
                self._save()
                if step := self._start.saved_age.step:
                    error.args = (f"{error}; the run is saved at step {step}",)
            raise

    def _save(self) -> None:
        start = self._start
        world = self._world
        if start.snapshot:
            with self._supervision.heartbeat.unhurried():  # Only a verified one is worth saving.
                start.snapshot = start.snapshot_finder.newest(start.saved_age)
        snapshot = start.snapshot
        if not snapshot or snapshot.progress.step <= start.saved_age.step:
            return
        kept = None if world.local_rank else self._scratch.read("manifest")
        manifest = world.broadcast_object(world.gather_distinct({"": kept} if kept else {}).get(""))
        if not manifest:
            return
        manifest = replace(manifest, progress=snapshot.progress)
        step = snapshot.progress.step
        config = start.checkpoint_config
        store = start.store
        heartbeat = self._supervision.heartbeat
        with contextlib.ExitStack() as stack:
            stack.enter_context(heartbeat.unhurried())
            stack.enter_context(contextlib.suppress(Diverged))  # Training will roll back.
            if world.rank == 0:
                start.take_over_store(stack)
                with using_storage(store.url):
                    owner = Owner.of(start.run_dir)
                    manifest = _completed(manifest, owner, config.best_metric)
                store.owner = owner if config.dir else None
            saver = AsyncSaver(store, config, world, on_progress=heartbeat.beat_if_starting)
            saver.save(_read_share(snapshot, world), manifest, pinnable=0)
            saver.wait()
            start.saved_age = snapshot.progress.age
            if world.rank == 0:
                with contextlib.suppress(OSError):
                    start.run_dir.event("checkpoint", step=step)
                    print(f"saved step {step} in {store.url}/{folder_name(step)}", flush=True)
        if world.device.type == "cuda":
            torch.cuda.empty_cache()
        world.barrier()


def _completed(manifest: Manifest, owner: Owner, best_metric: str) -> Manifest:
    """Adds what the run directory knows. Without its scores, a step is evaluated again."""
    scores = {
        name: value
        for row, _ in owner.run.metrics.read()
        if row["step"] == manifest.progress.step
        for name, value in row.items()
        if name.startswith("val_") or name == best_metric
    }
    return replace(
        manifest,
        run_id="".join(owner.ids[-1:]),
        launch="".join(owner.launches[-1:]),
        run_dir=str(owner.run.path.resolve()),
        scores=scores,
    )


@contextlib.contextmanager
def noting_failures(supervision: Supervision, rank: int) -> Iterator[None]:
    """Has the next round save first if the data or a callback fails, as they may do again."""
    try:
        yield
    except Exception as error:
        is_ours = getattr(error, "rank", None) in (None, rank)
        if is_ours and isinstance(error, Stale):
            Scratch(supervision.scratch).mark("data_is_stale")
        if is_ours and (isinstance(error, Unavailable) or was_raised_between_steps(error)):
            want_save(supervision)
        raise


def want_save(supervision: Supervision) -> None:
    """Has the next round save first. Any rank may call it alone."""
    Scratch(supervision.scratch).mark("wants_save")


def _read_share(saved: SavedState, world: World) -> dict[str, Any]:
    """Reads the plain values, and whole tensors of about equally many bytes on each rank."""
    sizes = {
        key: shape.numel() * dtype.itemsize
        for key, (shape, dtype) in saved.tensors.items()
        if SECOND_COPY not in key
    }
    loads = [(0, rank) for rank in range(world.size)]
    mine = []
    for key in sorted(sizes, key=lambda key: (-sizes[key], key)):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + sizes[key], rank))
        if rank == world.rank:
            mine.append(key)
    # The GPU is still empty, and the host may have room for the saver's copy only.
    on_gpu = world.device.type == "cuda"
    fits = on_gpu and sum(map(sizes.__getitem__, mine)) < 0.9 * torch.cuda.mem_get_info()[0]
    state = {}
    for key in mine:
        shape, dtype = saved.tensors[key]
        state[key] = torch.empty(shape, dtype=dtype, device=world.device if fits else "cpu")
    saved.read(state)
    return state | saved.values
