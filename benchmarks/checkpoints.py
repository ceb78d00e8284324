"""Saving and loading a real training state, beside a memory copy, `torch.save` and DCP."""

import argparse
import itertools
import os
import random
import shutil
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import psutil
import torch
import torch.distributed.checkpoint as dcp
from race import peak_resident_bytes

from trainer.checkpoint.export import weights as export_weights
from trainer.checkpoint.format import Manifest, Progress
from trainer.checkpoint.saver import AsyncSaver
from trainer.checkpoint.store import CheckpointStore
from trainer.config.compose import compose
from trainer.distributed import cpu, world
from trainer.distributed.shards import sharded_tensors
from trainer.run.lease import Lease
from trainer.training import loop
from trainer.training.setup.components import build_components
from trainer.training.setup.train_state import build_train_state

RECIPE = [
    *("experiment=demo", "model=llama", "model.width=768", "model.heads=12", "model.context=8"),
    *("train.global_batch=1", "train.device=cpu", "data.pattern=abc.py", "checkpoint.keep=1"),
]
# Weights and AdamW's two moments.
GIB_A_LAYER = 12 * 12 * 768**2 / 2**30


class Bench:
    """Each public method does one thing once. A load finds its files in the page cache."""

    def __init__(self, gib: float, folder: Path) -> None:
        config = compose([*RECIPE, f"model.layers={round(gib / GIB_A_LAYER)}"])
        here = world.init_world("cpu")
        self.built = build_train_state(config, here, build_components(config, here))
        next(loop.steps(self.built, 1))
        self.built.model.zero_grad()
        pieces = sharded_tensors(self.built.strategy.state())
        self.tensors = {key: next(iter(one.values())) for key, one in pieces.items()}
        self.bytes = sum(tensor.nbytes for tensor in self.tensors.values())
        self.folder = folder
        self.store = CheckpointStore(f"{folder}/ours")
        self.store.storage.take_over(Lease.take(folder, 30).fence)
        self.saver = AsyncSaver(self.store, config.checkpoint, here)
        self._steps = itertools.count(1)
        self._copies: list[torch.Tensor] = []

    def copy(self):
        self._copies = self._copies or [torch.empty_like(t) for t in self.tensors.values()]
        for target, source in zip(self._copies, self.tensors.values(), strict=True):
            target.copy_(source)

    def save(self):
        manifest = Manifest(Progress(next(self._steps)), {}, self.built.info, "")
        self.saver.save(self.built.strategy.state(), manifest)
        return self.saver.wait

    def torch_save(self):
        with (self.folder / "torch_save").open("wb") as file:
            torch.save(self.tensors, file)
            os.fsync(file.fileno())

    def dcp_save(self):
        dcp.save(self.tensors, checkpoint_id=self.folder / "dcp")

    def dcp_async_save(self):
        return dcp.async_save(self.tensors, checkpoint_id=self.folder / "async").result

    def load(self):
        self.built.strategy.load(self.store.open())

    def dcp_load(self):
        dcp.load(self.tensors, checkpoint_id=self.folder / "dcp")

    def export(self):
        checkpoint = self.store.open()
        tensors = export_weights.tensors_of(checkpoint, torch.float32)
        export_weights.write_safetensors(tensors, self.folder / "model.safetensors", checkpoint)


NAMES = {
    "copy": "A copy into reused memory",
    "save": "Pitstop's save",
    "torch_save": "`torch.save` and fsync",
    "dcp_save": "`dcp.save`",
    "dcp_async_save": "`dcp.async_save`",
    "load": "Pitstop's verified load",
    "dcp_load": "`dcp.load`",
    "export": "`pitstop export`",
}


def timed(action) -> tuple[float, float]:
    """Seconds until training could go on, and until the work is done."""
    start = time.perf_counter()
    finish = action()
    stall = time.perf_counter() - start
    if finish:
        finish()
    return stall, time.perf_counter() - start


def measure(bench: Bench, names: list[str], rounds: int) -> tuple[dict, dict]:
    extra = {}
    times = defaultdict(list)
    order = random.Random(0)
    for name in names:  # The first pass warms up, and shows the memory that each one takes.
        Path("/proc/self/clear_refs").write_text("5")
        before = psutil.Process().memory_info().rss
        timed(getattr(bench, name))
        extra[name] = (peak_resident_bytes(os.getpid()) - before) / bench.bytes
    for _ in range(rounds):
        for name in order.sample(names, len(names)):
            times[name].append(timed(getattr(bench, name)))
    return times, extra


def ratio(times: dict, ours: str, other: str) -> str:
    ratios = [a[0] / b[0] for a, b in zip(times[ours], times[other], strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def medians(pairs: list[tuple[float, float]]) -> list[float]:
    return [statistics.median(column) for column in zip(*pairs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    # Or freed blocks would stay with the process, and hide what the next contender takes.
    cpu.keep_freed_memory = lambda: None
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        bench = Bench(1, Path(scratch, "all"))
        times, extra = measure(bench, list(NAMES), options.rounds)
        print(f"| {bench.bytes / 2**30:.2f} GiB | Stall (s) | Done (s) | Extra memory (copies) |")
        print("|---|---|---|---|")
        for name, title in NAMES.items():
            stall, done = medians(times[name])
            print(f"| {title} | {stall:.3f} | {done:.2f} | {extra[name]:.2f} |")
        print(f"\nstall over copy: {ratio(times, 'save', 'copy')}")
        print(f"load over dcp.load: {ratio(times, 'load', 'dcp_load')}")
        print("\n| GiB | Stall (s/GiB) | Save (s/GiB) | Load (s/GiB) |\n|---|---|---|---|")
        for gib in (0.3, 1, 3):
            shutil.rmtree(bench.folder)
            del bench
            bench = Bench(gib, Path(scratch, str(gib)))
            times = measure(bench, ["save", "load"], 3)[0]
            size = bench.bytes / 2**30
            seconds = [*medians(times["save"]), medians(times["load"])[0]]
            print(f"| {size:.2f} | {' | '.join(f'{s / size:.3f}' for s in seconds)} |", flush=True)


if __name__ == "__main__":
    main()
