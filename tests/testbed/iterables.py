"""Users' iterable data sets of numbered samples, and a task that notes which it has trained on."""

import json
import os
import random
import time
from pathlib import Path

import numpy as np
import torch

from testbed.faults import Fault


def sample(number):
    return torch.tensor([number / 1000]), torch.tensor([float(number)])


def numbers(samples):
    return [int(target) for _, target in samples]


def rank_and_size():
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Noted:
    """Each step's loss is the mean number of its samples. It may have a `Fault`, or diverge."""

    def __init__(self, folder=None, seconds=0.0, poison=(), **fault):
        self.file = folder and Path(folder) / f"rank{rank_and_size()[0]}"
        self.seconds = seconds
        self.poison = torch.tensor(poison)
        self.fault = Fault(**fault)
        self.seen = []

    def count(self, targets):
        return len(targets)

    def loss(self, outputs, targets):
        if outputs.requires_grad:
            self.fault()
            time.sleep(self.seconds)
            self.seen += targets.flatten().int().tolist()
            if self.file:
                with self.file.open("a") as file:
                    print(targets.flatten().int().tolist(), file=file)
            if torch.isin(targets, self.poison).any():
                return (outputs * torch.nan).sum()
        return (targets + 0 * outputs).sum()


def noted(folder, rank):
    """The samples that a rank has trained on, without the passes that a restart has repeated."""
    lines = (folder / f"rank{rank}").read_text().splitlines()
    return [number for line in dict.fromkeys(lines) for number in json.loads(line)]


class Plain(torch.utils.data.IterableDataset):
    """Shuffles each epoch with a generator that goes on from the last."""

    def __init__(self, size=50):
        self.size = size
        self.draw = random.Random(0)

    def __iter__(self):
        return map(sample, self.draw.sample(range(self.size), self.size))


class Continuing(torch.utils.data.IterableDataset):
    """Keeps its position from one iter() to the next."""

    def __init__(self, size=50, sharded=False):
        rank, ranks = rank_and_size() if sharded else (0, 1)
        self.order = np.arange(rank, size, ranks)
        self.draw = random.Random(0)
        self.position = 0
        self.reads = 0

    def __iter__(self):
        while self.position < len(self.order):
            self.position += 1
            self.reads += 1
            yield sample(int(self.order[self.position - 1]))
        self.position = 0
        self.draw.shuffle(self.order)


class Stateful(Continuing):
    def __init__(self, size=50, sharded=False, ballast=0):
        super().__init__(size, sharded)
        self.ballast = torch.ones(ballast, dtype=torch.bfloat16)

    def state_dict(self):
        return {"at": (self.position, b"\xff"), 1: [self.order, self.draw.getstate(), self.ballast]}

    def load_state_dict(self, state):
        self.position, _ = state["at"]
        self.order, drawn, ballast = state[1]
        self.draw.setstate(drawn)
        assert torch.equal(ballast, self.ballast)


def changing(marker):
    """Is another once `marker` exists."""
    return Plain(60 if Path(marker).exists() else 50)


class Rows(torch.utils.data.IterableDataset):
    """Makes pairs of the rows of `datasets`, and passes on its state, but not `set_epoch`."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (sample(row["number"]) for row in self.rows)

    def state_dict(self):
        return self.rows.state_dict()

    def load_state_dict(self, state):
        self.rows.load_state_dict(state)


def of_datasets(size=50, buffer=0, split=False, place=None):
    import datasets
    from datasets.distributed import split_dataset_by_node

    rows = datasets.Dataset.from_dict({"number": range(size)}).to_iterable_dataset(num_shards=2)
    rows = split_dataset_by_node(rows, *(place or rank_and_size())) if split else rows
    return Rows(rows.shuffle(seed=0, buffer_size=buffer) if buffer else rows)


def write_tars(folder, size=400):
    import webdataset

    for shard in range(4):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for number in range(shard, size, 4):
                writer.write({"__key__": str(number), "cls": number})


def of_webdataset(folder, shuffle="seeded"):
    import webdataset

    urls = f"{folder}/{{0..3}}.tar"
    tars = webdataset.WebDataset(urls, shardshuffle=False, nodesplitter=webdataset.split_by_node)
    shuffled = tars.shuffle(30) if shuffle == "by time" else tars.compose(webdataset.detshuffle(30))
    return shuffled.map(lambda row: sample(int(row["cls"])))


def of_torchdata(size=50):
    from torchdata import nodes

    sampler = torch.utils.data.distributed.DistributedSampler(range(size), 1, 0)
    return nodes.Loader(nodes.Mapper(nodes.SamplerWrapper(sampler), sample))


def plainly(dataset, count):
    """The first numbers that a loop over its epochs gives."""
    seen = []
    while len(seen) < count:
        seen += numbers(dataset)
    return seen[:count]
