"""Numbered records, and ways to see which of them a stream gives."""

import contextlib
import gzip
import json
import os
import random
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from testbed.corpora import jsonl
from testbed.faults import Paced
from trainer.data.streaming.supply import Share

# One record is one sample, and a pool has about 25 of them.
SMALL_POOLS = ("data.streaming=true", "data.packing=none", "data.lanes=4", "data.shuffle_kib=1")


def texts(count, mark="#"):
    """Each fits a context of 12 bytes."""
    draw = random.Random(count)
    return [f"{mark}{n} " + "é" * draw.randrange(3) for n in range(count)]


def write_shards(folder, documents, kind="jsonl"):
    """Files of very different sizes, of which one is empty."""
    folder.mkdir(parents=True)
    records = [{"id": number, "text": text} for number, text in enumerate(documents)]
    edges = [0, 1, 1, len(records) // 5, len(records) // 2, len(records)]
    for number in range(5):
        own = records[edges[number] : edges[number + 1]]
        if kind == "parquet":
            import pyarrow.parquet

            table = pyarrow.Table.from_pylist(records).slice(edges[number], len(own))
            pyarrow.parquet.write_table(table, folder / f"{number}.parquet", row_group_size=13)
        else:
            jsonl(folder / f"{number}.{kind}", own, gzip.compress if ".gz" in kind else bytes)
    return folder


def decoded(inputs):
    """The text of each padded row of bytes."""
    return [bytes(row).rstrip(b"\0").decode().removesuffix("\n") for row in inputs.tolist()]


@contextlib.contextmanager
def reading(source, place=None, seed=0, notes=None, end=10**9):
    """Yields a function that gives a batch with the place before it. Nothing is left on disk."""

    def take(start, stop):
        source.reach(start, stop, (end - stop) // (stop - start))
        place = json.loads(json.dumps(source.place(start)))
        return source.batch(np.arange(start, stop), 0, start), place

    note = (notes if notes is not None else []).append
    with (
        tempfile.TemporaryDirectory() as folder,
        source.opened(place, seed, Path(folder), Share(0, 1, 2), note),
    ):
        yield take


def streamed(source, count, start=0, **options):
    """The texts of so many samples."""
    with reading(source, **options) as take:
        (inputs, _), _ = take(start, start + count)
    return decoded(inputs)


class Noting(Paced):
    """As the task and also as a callback, it writes down what each step has trained on."""

    log = None

    def on_start(self, run):
        Noting.log = (
            run.dir / f"seen-{os.environ['RANK']}-{run.step}-{random.SystemRandom().random()}"
        )
        self.on_step(run)

    def on_step(self, run):
        Noting.step = run.step + 1

    def loss(self, outputs, targets):
        if Noting.log and outputs.requires_grad:
            with Noting.log.open("a") as file:
                for row in targets.tolist():
                    text = bytes(token for token in row if token >= 0).decode()
                    file.write(json.dumps([Noting.step, "#" + text[:-1]]) + "\n")
        return super().loss(outputs, targets)


NOTING = ("task._target_=testbed.streams.Noting", "callbacks.note._target_=testbed.streams.Noting")


def trained_on(run, first, last):
    """How often each record is in these steps. A step that is repeated counts once."""
    lines = {line for file in run.path.glob("seen-*") for line in file.read_text().splitlines()}
    return Counter(text for step, text in map(json.loads, lines) if first <= step <= last)
