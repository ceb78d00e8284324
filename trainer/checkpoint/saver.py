"""Saves checkpoints in the background. Training waits only while a rank's shards are copied."""

import contextlib
import copy
import json
import math
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from trainer.checkpoint import writing
from trainer.checkpoint.format import (
    CALLBACKS,
    DCP_METADATA,
    INDEX,
    SECOND_COPY,
    Manifest,
    checksum,
)
from trainer.checkpoint.planner import SavePlanner
from trainer.checkpoint.shard_files import Span, Table
from trainer.checkpoint.staging import Buffer, FlatState, PlannedShard
from trainer.checkpoint.store import CheckpointStore, folder_name
from trainer.config.schema.training import CheckpointConfig
from trainer.distributed.shards import LocalShards
from trainer.distributed.world import World
from trainer.utils.errors import Diverged, FatalError, SaveError

# DCP's metadata describes every shard, which takes rank 0 half a second for this many.
MOST_SHARDS_FOR_DCP = 16_384


class WrittenFile(NamedTuple):
    """What a rank tells rank 0 about its file."""

    name: str
    span: Span
    # Only if DCP's metadata is to be written.
    table: Table | None


class Staged(NamedTuple):
    """A copy of the state in a snapshot's slot, and the seconds that it took from training."""

    buffer: Buffer
    stall: float


class _Save(NamedTuple):
    """All that one save writes. Training changes none of it."""

    manifest: Manifest
    shards: list[tuple[PlannedShard, Tensor]]
    # Buffers, such as masks, may be infinite on purpose.
    finite_keys: set[str]
    stall: float


class AsyncSaver:
    """Writes the state to storage from a thread, out of a snapshot or a reused buffer of its own.

    All ranks call each method together. At most one save is in flight.
    """

    def __init__(
        self,
        store: CheckpointStore,
        config: CheckpointConfig,
        world: World,
        on_end: Callable[[int, Exception | None], None] = lambda step, error: None,
        on_progress: Callable[[], None] = lambda: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`on_end` is called from the background as soon as a save is committed or has failed."""
        self.clock = clock
        self.store = store
        self.config = config
        self.world = world
        self.on_end = on_end
        self.on_progress = on_progress
        self._planner = SavePlanner(world, world.size)
        self._buffer: Buffer | None = None
        self._save: _Save | None = None
        self._background_world: World | None = None
        self._thread: threading.Thread | None = None
        self.error: Exception | None = None
        # The seconds that the last save took from training, and the seconds that it ran.
        self.cost = 0.0
        self.duration = 0.0
        # Why the last save's copy from the GPU was slow, if it was.
        self.over_budget = False
        self.pinning_failed = False

    def save(
        self,
        state: dict[str, Any],
        manifest: Manifest,
        staged: Staged | None = None,
        pinnable: float = math.inf,
    ) -> None:
        """Starts a save. It writes from `staged`, which must not change for as long as it may.

        Without that it makes a copy, which on CUDA is pinned if it takes at most `pinnable` bytes.
        """
        self.wait()
        # A thread cannot share a group with the training that goes on beside it.
        self._background_world = self._background_world or self.world.with_own_group()
        start = self.clock()
        flat = FlatState({key: value for key, value in state.items() if SECOND_COPY not in key})
        if staged:
            flat.narrow_to(staged.buffer)
        self._plan = self._planner.plan(flat)
        if key := self._plan.misfit:  # Such a checkpoint would pass every checksum, and never load.
            raise FatalError(
                f"cannot save {key}: the ranks' pieces of it do not add up to one tensor"
            )
        local = self._plan.local
        self._save = None
        if staged:
            self._buffer = None
            tensors = [flat.views[index] for index in local.indices]
            start -= staged.stall
        else:
            if not self._buffer or self._buffer.plan is not local:
                self._buffer = None  # Or there would be two copies for a moment.
                on_gpu = self.world.device.type == "cuda"
                self.over_budget = on_gpu and local.nbytes > pinnable
                self._buffer = Buffer(local, pin=on_gpu and not self.over_budget)
                self.pinning_failed = self._buffer.pinning_failed
                start = self.clock()
            self._buffer.fill(flat)
            tensors = self._buffer.tensors
        progress = copy.deepcopy(manifest.progress)
        self._save = _Save(
            replace(manifest, progress=progress, values=copy.deepcopy(flat.values)),
            list(zip(local.shards, tensors, strict=True)),
            {key for key, value in state.items() if isinstance(value, LocalShards)},
            self.clock() - start,
        )
        self.write()

    def write(self) -> None:
        """Starts to write what `save` was last given. A save that has failed is tried again so."""
        self._thread = threading.Thread(target=self._run, args=(self._save,), daemon=True)
        self._thread.start()

    @property
    def busy(self) -> bool:
        """Whether this rank's part of a save is still running."""
        return bool(self._thread and self._thread.is_alive())

    def wait(self) -> None:
        """Waits for the save in flight, and raises the last save's error if it failed."""
        if self._thread:
            self._thread.join()
        error = self.error
        self._thread = None
        self.error = None
        if error:
            raise error

    def _run(self, save: _Save) -> None:
        start = self.clock() - save.stall
        step = save.manifest.progress.step
        try:
            self._write(save)
        except Exception as error:
            self.error = error
        self.cost = save.stall + time.thread_time()
        self.duration = self.clock() - start
        try:
            self.on_end(step, self.error)
            if not self.error and self.world.rank == 0:
                self.store.prune(self.config, step)
        except FatalError as error:
            self.error = self.error or error

    def _write(self, save: _Save) -> None:
        """Has rank 0 begin the checkpoint, every rank write its shards, and rank 0 commit."""
        world = self._background_world
        storage = self.store.storage
        assert world
        manifest = replace(save.manifest)  # The commit adds to it.
        step = manifest.progress.step
        folder = folder_name(step)
        is_rank_zero = world.rank == 0

        def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
            """An error comes back as a value, so that this rank can tell the others."""
            try:
                return function(*arguments)
            except OSError as error:
                reason = error.strerror or str(error)
                return SaveError(f"cannot save step {step} in {storage.url}: {reason}")
            except FatalError as error:
                return error

        outcome = world.broadcast_object(attempt(self._begin, manifest) if is_rank_zero else None)
        if not isinstance(outcome, Exception):
            place = outcome
            written = attempt(self._write_local_shards, place, save)
            files = world.gather_object(written)
            digest = checksum(json.dumps(manifest.values).encode())
            values = list(world.gather_distinct({digest: manifest.values}).values())
            outcome = next((file for file in files if isinstance(file, Exception)), None)
            if is_rank_zero:
                outcome = outcome or attempt(self._commit, place, manifest, files, values)
                if outcome:  # It may have filled the disk.
                    with contextlib.suppress(OSError, FatalError):
                        storage.abandon(folder)
            outcome = world.broadcast_object(outcome)
        if outcome:
            raise outcome

    def _begin(self, manifest: Manifest) -> str:
        self.store.require_own()
        return self.store.begin(manifest.progress.step)

    def _write_local_shards(self, place: str, save: _Save) -> WrittenFile | None:
        step = save.manifest.progress.step
        for (key, *_), tensor in save.shards:
            # A finite gradient can still overflow in the optimizer.
            is_ours = not key.startswith(CALLBACKS)  # A callback may keep a NaN.
            if is_ours and _has_bad_values(tensor, key in save.finite_keys):
                raise Diverged(f"{key} is not finite after step {step}", step, step)
        if not save.shards:
            return None
        name = f"rank{self.world.rank}_{secrets.token_hex(4)}.distcp"
        with self.store.storage.create(f"{place}/{name}") as file:
            table, span = writing.write_shards(file, save.shards, self.on_progress)
        for_dcp = self._plan.catalog.count <= MOST_SHARDS_FOR_DCP
        return WrittenFile(name, span, table if for_dcp else None)

    def _commit(
        self,
        place: str,
        manifest: Manifest,
        files: list[WrittenFile | None],
        values: list[dict[str, Any]],
    ) -> None:
        # Where ranks differ, the lowest rank's value wins.
        manifest.values = {key: value for some in reversed(values) for key, value in some.items()}
        catalog = self._plan.catalog
        written = {rank: file for rank, file in enumerate(files) if file}
        listed = [(rank, file.name, *file.span) for rank, file in written.items()]
        contents = {INDEX: writing.index(catalog, listed)}
        if tables := {rank: file.table for rank, file in written.items() if file.table}:
            names = {rank: file.name for rank, file in written.items()}
            contents[DCP_METADATA] = writing.dcp_metadata(catalog, names, tables)
        for name, content in contents.items():
            with self.store.storage.create(f"{place}/{name}") as stream:
                stream.write(content)
            manifest.checksums = manifest.checksums | {name: checksum(content)}
        self.store.storage.commit(folder_name(manifest.progress.step), manifest.encode())


def _has_bad_values(tensor: Tensor, must_be_finite: bool) -> bool:
    """Whether `tensor` holds a NaN, or an infinity although it `must_be_finite`."""
    if not tensor.is_floating_point() or not tensor.numel() or tensor.element_size() < 2:
        return False
    # NumPy, because torch would start a second team of threads beside training's.
    values = tensor.numpy() if tensor.element_size() > 2 else tensor.float().numpy()
    low = float(values.min())
    high = float(values.max())
    return math.isnan(low) or (must_be_finite and max(-low, high) == math.inf)
