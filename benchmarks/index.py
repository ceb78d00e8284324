"""What the index of a checkpoint costs one rank, for GPT-3 175B on 512 and on 4,096 ranks.

One process plays the ranks in turn, with shapes in place of tensors. It times the real code for
planning, writing and reading the index, with the messages of all ranks but no network.
"""

import argparse
import functools
import gc
import tempfile
import time
import tracemalloc
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch
from figures import spread

from trainer.checkpoint import planner
from trainer.checkpoint.catalog import Holding
from trainer.checkpoint.format import CHUNK, Manifest, Progress, checksum
from trainer.checkpoint.saver import AsyncSaver, WrittenFile
from trainer.checkpoint.shard_files import Record, Span, encode_table
from trainer.checkpoint.staging import FlatState
from trainer.checkpoint.store import CheckpointStore
from trainer.config.schema.model import GPTConfig
from trainer.config.schema.training import CheckpointConfig
from trainer.data import DataInfo
from trainer.distributed import messages
from trainer.distributed.parallel_dims import ParallelDims
from trainer.distributed.shards import LocalShards, TensorShard
from trainer.distributed.world import World
from trainer.models import gpt
from trainer.run.lease import Lease

MODEL = GPTConfig(layers=96, heads=96, width=12288, context=2048, vocab_size=50304, bias=True)
COLUMNS = ("qkv.weight", "qkv.bias", "up.weight", "up.bias", "tokens.weight")
ROWS = ("out.weight", "down.weight")


@functools.cache
def kinds():
    """The checkpoint's keys, by their tensor's shape and the dimension that `tp` cuts."""
    keys = defaultdict(list)
    for name, parameter in gpt.build(MODEL, DataInfo("")).named_parameters():
        cut = 0 if name.endswith(COLUMNS) else 1 if name.endswith(ROWS) else None
        moments = (f"optimizer.{name}.{key}" for key in ("exp_avg", "exp_avg_sq"))
        keys[tuple(parameter.shape), cut] += [f"model.{name}", *moments]
        keys[(), None].append(f"optimizer.{name}.step")
    return keys


def shards_of(rank, ranks):
    """Under the layout that the planner picks for 512 H100s. More ranks make more shards."""
    dims = ParallelDims(ranks, tp=2, replicas=4)
    place = dims.coordinates(rank)
    for (shape, cut), keys in kinds().items():
        shard = TensorShard.whole(shape)
        shard = shard if cut is None else shard.chunk(cut, place["tp"], dims.tp)
        yield keys, shard.chunk(0, place["shard"], dims.shards) if shape else shard


def state_of(rank, ranks):
    return {
        key: LocalShards({shard: torch.empty(shard.size, device="meta")})
        for keys, shard in shards_of(rank, ranks)
        for key in keys
        if shard.numel
    }


@dataclass
class Outline:
    """Stands for the `FlatState` of a rank that is not timed."""

    ranks: int

    def holdings(self, rank):
        held = shards_of(rank, self.ranks)
        return [Holding(tuple(keys), "float32", s, rank) for keys, s in held if s.numel]


class NotYetKnown(Exception):
    """A rank has got as far as it can before the others have had their turn."""


@dataclass(frozen=True)
class Replayed(World):
    """A rank that gets the messages that the others left in `sent`, by collective and rank."""

    sent: dict = field(default_factory=dict)
    calls: list = field(default_factory=list)

    def _next(self):
        self.calls.append(self.sent.setdefault(len(self.calls), {}))
        return self.calls[-1]

    def any_rank(self, flag):
        return flag

    def gather_object(self, value):
        sent = self._next()
        sent[self.rank] = messages.pack(value, "")
        if not self.rank and len(sent) < self.size:
            raise NotYetKnown
        return [] if self.rank else [messages.unpack(sent[r], "") for r in range(self.size)]

    def broadcast_object(self, value):
        sent = self._next()
        if not self.rank:
            sent[0] = messages.pack(value, "")
            return value
        if not sent:
            raise NotYetKnown
        return messages.unpack(sent[0], "")


def table_of(shards):
    """Its checksums are made up, and as many as the shards would have."""
    lengths = {(key, shard.offset): 4 * shard.numel for key, shard in shards}
    digests = {name: [checksum(b"")] * max(1, n // CHUNK) for name, n in lengths.items()}
    return encode_table(
        {name: Record(2**32, n, 1024, digests[name]) for name, n in lengths.items()}
    )


class Job:
    def __init__(self, ranks, folder):
        self.ranks = ranks
        self.sent = {}
        self.states = functools.cache(state_of)
        for _ in range(2):
            for rank in reversed(range(ranks)):
                try:
                    planner._gather_catalog(Outline(ranks), self.world(rank))
                except NotYetKnown:
                    continue
        self.store = CheckpointStore(f"{folder}/checkpoints")
        self.store.storage.take_over(Lease.take(folder, 30).fence)
        self.saver = AsyncSaver(self.store, CheckpointConfig(), self.world(0))
        self.saver._plan = self.plan(0)
        self.step = 0
        # Only the files that the resumes below read are written.
        catalog = self.saver._plan.catalog
        self.tables = {rank: table_of(catalog.held_by(rank)) for rank in self.needed(catalog)}
        self.files = []
        for rank in range(ranks):
            table = self.tables.get(rank, b"")
            written = WrittenFile(f"rank{rank}.distcp", Span(0, len(table), checksum(table)), None)
            self.files.append(messages.pack(written, ""))

    def needed(self, catalog):
        return {
            catalog.holders(key)[stored][0]
            for ranks in (self.ranks, self.ranks // 2)
            for key, shards in self.states(5, ranks).items()
            for wanted in shards
            for stored, _ in catalog.covering(key, wanted)
        }

    def world(self, rank):
        return Replayed(rank, self.ranks, rank % 8, 8, torch.device("cpu"), sent=self.sent)

    def plan(self, rank):
        flat = FlatState(self.states(rank, self.ranks))
        return planner.SavePlanner(self.world(rank), self.ranks).plan(flat)

    def save(self, rank, first):
        plan = self.plan(rank) if first else self.saver._plan
        if not first:
            FlatState(self.states(rank, self.ranks))
        table_of((planned.key, planned.shard) for planned in plan.local.shards)
        if rank == 0:
            self.step += 1
            place = self.store.begin(self.step)
            files = [messages.unpack(message, "") for message in self.files]
            self.saver._commit(
                place, Manifest(Progress(self.step), {}, DataInfo(""), ""), files, []
            )

    def resume(self, ranks):
        checkpoint = self.store.open()
        for rank in checkpoint.overlaps(self.states(5, ranks)):
            checkpoint.table(rank)


def measure(action, rounds):
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - start)
    tracemalloc.start()
    action()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak / 1e6


def figures(ranks, rounds):
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(ranks, Path(scratch))
        saves = {
            "The first save, on rank 0": functools.partial(job.save, 0, first=True),
            "The first save, on another rank": functools.partial(job.save, 5, first=True),
            "A later save, on rank 0": functools.partial(job.save, 0, first=False),
        }
        found = {name: measure(action, rounds) for name, action in saves.items()}
        folder = Path(job.store.open().name)
        for rank, table in job.tables.items():
            (folder / f"rank{rank}.distcp").write_bytes(table)
        for name, now in (("A resume", ranks), ("A resume on half the ranks", ranks // 2)):
            found[name] = measure(functools.partial(job.resume, now), rounds)
        size = (folder / "index.json").stat().st_size
        print(f"{ranks} ranks: {job.saver._plan.catalog.count:,} shards, index.json {size:,} bytes")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    kinds()
    gc.freeze()  # As a rank does with torch's objects.
    small, large = (figures(ranks, rounds) for ranks in (512, 4096))
    print("| | 512 ranks (s) | MB | 4,096 ranks (s) | MB |\n|---|---|---|---|---|")
    for name in small:
        cells = (f"{spread(seconds)} | {mb:.0f}" for seconds, mb in (small[name], large[name]))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
