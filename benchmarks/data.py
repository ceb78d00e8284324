"""How fast data arrives: token files, the wait in the recipes, large corpora and tokenising."""

import argparse
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from figures import spread

from trainer.config.compose import compose
from trainer.config.schema.data import JsonlConfig, TextConfig, TokensConfig
from trainer.data import LoadContext
from trainer.data.batching.loader import BatchSplit, Loader
from trainer.data.batching.order import SampleOrder
from trainer.data.formats import jsonl, text, tokens
from trainer.distributed import world
from trainer.training.setup.components import build_components
from trainer.training.setup.train_state import build_train_state

CONTEXT = 1024
BATCH = 32


def timed(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def loader_of(path):
    data = tokens.load(TokensConfig(str(path), vocab_size=50257), LoadContext(CONTEXT))
    order = SampleOrder(len(data.train), 0)
    batch_split = BatchSplit(0, 1, BATCH)
    return Loader(data.train, order, batch_split, len, 0, torch.device("cpu"), 0, CONTEXT)


def read(loader, start, batches):
    for _ in loader.batches(start, start + batches * BATCH, BATCH):
        pass


def feeding(scratch, rounds):
    for shard in range(16):
        values = np.random.default_rng(shard).integers(0, 50257, 1 << 25, np.uint16)
        values.tofile(scratch / f"{shard}.bin")
    loader = loader_of(scratch)
    rates = [500 * BATCH * CONTEXT / timed(read, loader, n * 10**6, 500) for n in range(rounds)]
    print(f"\n1 GiB in 16 shards feeds {spread([r / 1e6 for r in rates], 0)} million tokens/s")


def opening(path, seed):
    """In a process of its own: seconds to start, seconds to seek, and MiB of private memory."""

    def private():
        memory = psutil.Process().memory_info()
        return (memory.rss - memory.shared) / 2**20

    before = private()
    start = time.perf_counter()
    loader = loader_of(path)
    started = time.perf_counter() - start
    draw = random.Random(seed)
    seeks = [timed(read, loader, draw.randrange(10**12), 1) for _ in range(100)]
    return 1e3 * started, 1e3 * statistics.median(seeks), private() - before


def scaling(scratch, rounds):
    found = {1: [], 10: [], 100: []}
    for number in range(rounds):
        for size in random.sample(list(found), len(found)):
            # A new file each time, so that none is in the page cache.
            with tempfile.NamedTemporaryFile(dir=scratch) as file:
                file.truncate(size * 10**9)
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    found[size].append(pool.apply(opening, (file.name, number)))
    print(
        "\n| GB | Start-up (ms) | Seek and batch (ms) | Private memory (MiB) |\n|---|---|---|---|"
    )
    for size, rows in found.items():
        print(f"| {size} | {' | '.join(spread(column, 1) for column in zip(*rows, strict=True))} |")


def waiting(overrides):
    config = compose(overrides)
    here = world.init_world("cpu")
    built = build_train_state(config, here, build_components(config, here))
    size = config.train.global_batch
    batches = built.train_loader.batches(0, 200 * size, size)
    waits = 0.0
    steps = 0.0
    for _ in range(200):
        start = time.perf_counter()
        batch = next(batches)
        waits += time.perf_counter() - start
        steps += timed(built.strategy.step, batch, 1e-3, False)
    print(f"\n{overrides[0]}: data wait is {waits / (waits + steps):.2%} of the step")


def tokenising(scratch, source, name, rounds):
    from trainer.data.text import tokenizers

    whole = source.read_text() * 16
    documents = [whole[start : start + 4000] for start in range(0, len(whole), 4000)]
    (scratch / "a.txt").write_text(whole)
    (scratch / "a.jsonl").write_text("".join(json.dumps({"text": d}) + "\n" for d in documents))
    ours = tokenizers.HFTokenizer(name)
    # Neither side is timed for loading the tokenizer.
    tokenizers.named = lambda *_: ours

    def bare(_):
        for start in range(0, len(documents), 1000):
            batch = ours.library.backend_tokenizer.encode_batch_fast(
                documents[start : start + 1000]
            )
            [encoding.ids for encoding in batch]

    def through(module, schema, file):
        return lambda cache: module.load(
            schema(str(scratch / file), cache=cache), LoadContext(CONTEXT)
        )

    ways = {
        "bare": bare,
        "data=text": through(text, TextConfig, "a.txt"),
        "data=jsonl": through(jsonl, JsonlConfig, "a.jsonl"),
    }
    seconds = {way: [] for way in ways}
    for _ in range(rounds):
        for way in random.sample(list(ways), len(ways)):
            seconds[way].append(timed(ways[way], tempfile.mkdtemp(dir=scratch)))
    print(f"\nBare tokenizer: {len(whole) / statistics.median(seconds['bare']) / 1e6:.1f} MB/s")
    for way in list(ways)[1:]:
        ratios = [a / b for a, b in zip(seconds["bare"], seconds[way], strict=True)]
        print(f"{way} into the cache: {spread(ratios)} times that")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare")
    parser.add_argument("--fashion-mnist", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    for measure in (scaling, feeding):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), options.rounds)
    waiting(["experiment=shakespeare", f"data.path={options.text}"])
    waiting(["experiment=fashion_mnist", f"data.path={options.fashion_mnist}"])
    with tempfile.TemporaryDirectory() as scratch:
        tokenising(Path(scratch), options.text, options.tokenizer, options.rounds)


if __name__ == "__main__":
    main()
