"""Streamed records from a real S3 server: the start, a resume, the bytes, the wait and the speed.

The model is one embedding, so that the data's share of each figure is as large as it can be.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from figures import spread

HERE = Path(__file__).parent
TOKENIZER = "openai-community/gpt2"
CONTEXT = 1024
BATCH = 64
FILES = 16
FILE_BYTES = 3 << 20
KINDS = ("jsonl", "parquet")


class Lookup(torch.nn.Embedding):
    def __init__(self):
        super().__init__(50257, 2)


class Sleeping:
    """A loss that takes as long as a real step would on GPUs, which need no core for it."""

    reduction = "sum"

    def __init__(self, seconds=0.0):
        self.seconds = seconds

    def count(self, targets):
        return targets.numel()

    def loss(self, outputs, targets):
        time.sleep(self.seconds)
        return outputs.square().sum()


def write_corpus(text, folder):
    """Documents of 20 to 200 consecutive lines, in both formats."""
    import pyarrow.parquet

    lines = text.read_text().splitlines(keepends=True)
    draw = random.Random(0)
    for number in range(FILES):
        documents = []
        while sum(map(len, documents)) < FILE_BYTES:
            first = draw.randrange(len(lines) - 200)
            documents.append("".join(lines[first : first + draw.randint(20, 200)]))
        for kind in KINDS:
            (folder / kind).mkdir(exist_ok=True)
        records = "".join(json.dumps({"text": one}) + "\n" for one in documents)
        (folder / "jsonl" / f"{number:02}.jsonl").write_text(records)
        table = pyarrow.table({"text": documents})
        file = folder / "parquet" / f"{number:02}.parquet"
        pyarrow.parquet.write_table(table, file, row_group_size=250)


def train(run, kind, path, *more):
    """The seconds from the command to its first step. It has a cache of its own, which is empty."""
    keys = (
        *(f"data={kind}", f"data.path={path}", "data.streaming=true", f"data.context={CONTEXT}"),
        *(f"data.tokenizer={TOKENIZER}", f"data.cache={run}-cache", f"run.dir={run}"),
        *("model._target_=streams.Lookup", "task._target_=streams.Sleeping", "eval.every=0"),
        *(f"train.global_batch={BATCH}", f"train.micro_batch={BATCH}", "train.steps=100000"),
        *("wandb.mode=disabled", "log.every=1", *more),
    )
    shutil.rmtree(f"{run}-cache", ignore_errors=True)
    start = time.time()
    line = [sys.executable, "-m", "launch", "train", *keys]
    done = subprocess.run(line, cwd=HERE, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return next(row["time"] for row in rows(run, "metrics") if row["time"] > start) - start


def rows(run, name):
    return [json.loads(line) for line in (run / f"{name}.jsonl").read_text().splitlines()]


def interleaved(rounds, measure, first, second):
    """Each round's result for `second` over that for `first`, and the latter's."""
    pairs = []
    for number in range(rounds):
        found = {one: measure(one) for one in (first, second)[:: -1 if number % 2 else 1]}
        pairs.append((found[second] / found[first], found[first]))
    return [list(column) for column in zip(*pairs, strict=True)]


def start_and_resume(kind, scratch, rounds):
    run = scratch / "run"

    def start(size):
        shutil.rmtree(run, ignore_errors=True)
        return train(run, kind, f"s3://{kind}/{size}", "train.stop_at=1")

    def resume(step):
        """As on a copy of the checkpoint, where no tokens lie ready."""
        shutil.rmtree(run)
        shutil.copytree(scratch / f"at{step}", run, ignore=shutil.ignore_patterns("stream"))
        return train(run, kind, f"s3://{kind}/large", f"train.stop_at={step + 1}")

    ratios, seconds = interleaved(rounds, start, "small", "large")
    yield (
        "Command to first step, 10 times the data",
        f"{spread(ratios)} of {np.median(seconds):.1f} s",
    )
    shutil.rmtree(run)
    for step in (50, 500):
        train(run, kind, f"s3://{kind}/large", f"train.stop_at={step}")
        shutil.copytree(run, scratch / f"at{step}")
    ratios, seconds = interleaved(rounds, resume, 50, 500)
    yield "Resume at 10 times the position", f"{spread(ratios)} of {np.median(seconds):.1f} s"


def fetched(kind, scratch, proxy, corpus, tokens):
    """Over all whole steps of one epoch, on 2 ranks."""
    proxy.bytes = 0
    steps = (tokens - 1) // CONTEXT // BATCH
    more = (f"train.steps={steps}", "launch.nproc=2", "data.val_fraction=0")
    train(scratch / "epoch", kind, f"s3://{kind}/small", *more)
    size = sum(file.stat().st_size for file in (corpus / kind).iterdir())
    return f"{proxy.bytes / size:.2f}"


def waited(kind, scratch, proxy):
    """From the second row of the ledger on, which leaves the start out."""
    proxy.latency = 0.05
    train(scratch / "wait", kind, f"s3://{kind}/large", "task.seconds=0.25", "train.steps=160")
    proxy.latency = 0
    first, *_, last = (row["seconds"] for row in rows(scratch / "wait", "ledger") if row["step"])
    wait, training = (last[key] - first[key] for key in ("data_wait", "training"))
    return f"{100 * wait / (wait + training):.2f}%"


def ours(kind, corpus, scratch, workers, steps):
    from trainer.config.compose import compose
    from trainer.data.formats import registry
    from trainer.data.streaming.supply import Share

    keys = (f"data={kind}", f"data.path={corpus / kind}", f"data.tokenizer={TOKENIZER}")
    config = compose([*keys, "data.streaming=true", f"model.context={CONTEXT}"])
    source = registry.load(config).train
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        start = time.perf_counter()
        with source.opened(None, 0, Path(folder), Share(0, 1, workers), lambda line: None):
            for step in range(steps):
                source.reach(step * BATCH, (step + 1) * BATCH, steps - step - 1)
                source.batch(np.arange(step * BATCH, (step + 1) * BATCH), 0, 0)
            return time.perf_counter() - start


def theirs(kind, corpus, tokenizer, workers, steps):
    """Shuffled, tokenised in batches and packed, as in transformers' own example of streaming."""
    import datasets

    def pack(records):
        encoded = tokenizer(records["text"], return_attention_mask=False, verbose=False)
        documents = ([*ids, tokenizer.eos_token_id] for ids in encoded["input_ids"])
        tokens = np.fromiter(itertools.chain.from_iterable(documents), np.int64)
        return {"ids": list(tokens[: len(tokens) // CONTEXT * CONTEXT].reshape(-1, CONTEXT))}

    stream = datasets.load_dataset(str(corpus / kind), streaming=True, split="train")
    # Reading several shards into one buffer would leave it a single worker.
    stream = stream.shuffle(seed=0, max_buffer_input_shards=1)
    stream = stream.map(pack, batched=True, batch_size=200, remove_columns=["text"])
    start = time.perf_counter()
    loader = torch.utils.data.DataLoader(stream, BATCH, num_workers=workers)
    for step, _ in enumerate(loader, 1):
        if step == steps:
            return time.perf_counter() - start
    raise AssertionError("the corpus is too short")


def speed(kind, corpus, scratch, tokenizer, rounds):
    steps = 110
    for workers in (1, 2):

        def seconds(who, workers=workers):
            if who == "ours":
                return ours(kind, corpus, scratch, workers, steps)
            return theirs(kind, corpus, tokenizer, workers, steps)

        ratios, own = interleaved(rounds, seconds, "ours", "theirs")
        rate = steps * BATCH * CONTEXT / np.median(own) / 1e6
        yield (
            f"Speed over `datasets`, {workers} worker(s)",
            f"{spread(ratios)} at {rate:.1f}M tokens/s",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    sys.path.append(str(HERE.parent / "tests"))
    import transformers
    from testbed import stores

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    table = {}
    with tempfile.TemporaryDirectory() as name:
        corpus = Path(name)
        write_corpus(arguments.text, corpus)
        lines = (line for file in corpus.glob("jsonl/*") for line in file.read_text().splitlines())
        texts = [json.loads(line)["text"] for line in lines]
        tokens = sum(len(one) + 1 for one in tokenizer.backend_tokenizer.encode_batch_fast(texts))
        with stores.s3(stores.minio, corpus) as (s3, port), stores.Proxy(port) as proxy:
            s3.connect()  # To the server itself, as the proxy takes no uploads.
            os.environ.update(stores.s3_variables(proxy.port))
            for kind in KINDS:
                s3.mkdir(kind)
                for file in (corpus / kind).iterdir():
                    for key in ("small/", *(f"large/{copy}" for copy in range(10))):
                        s3.put_file(str(file), f"{kind}/{key}{file.name}")
                scratch = corpus / f"{kind}-runs"
                scratch.mkdir()
                found = dict(start_and_resume(kind, scratch, arguments.rounds))
                found["Bytes fetched over an epoch"] = fetched(kind, scratch, proxy, corpus, tokens)
                found["Data wait at 50 ms a request"] = waited(kind, scratch, proxy)
                found |= speed(kind, corpus, scratch, tokenizer, arguments.rounds)
                for measure, result in found.items():
                    table.setdefault(measure, []).append(result)
    print("| Measure | JSON Lines | Parquet |\n|---|---|---|")
    for measure, results in table.items():
        print(f"| {measure} | {' | '.join(results)} |")


if __name__ == "__main__":
    main()
