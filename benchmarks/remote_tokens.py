"""Token files and tar shards in MinIO, behind a proxy that adds 50 ms to each request.

It measures the start and a resume for ten times the data and the position, the bytes that an epoch
fetches, and the data wait. Each rank has one thread. Each start has empty caches,
and each resume an empty node cache.
"""

import argparse
import contextlib
import io
import os
import statistics
import sys
import tarfile
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import numpy as np
from figures import spread
from PIL import Image
from testbed import stores
from testbed.helpers import PITSTOP, Run, command

# Two shards are too many tokens to be checked in full at the start.
SHARD = 10_000_000
MODEL = ("model.layers=2", "model.heads=4", "model.width=64", "model.context=128")
# It computes next to nothing, so that an epoch takes seconds.
IDLE = ("model._target_=torch.nn.Embedding", "model.num_embeddings=4", "model.embedding_dim=4")
TOKENS = ("data=tokens", "data.vocab_size=4", "eval.every=0")


def fill(client):
    """Uploads 2 and 20 token shards and 4 tar shards, and returns the bytes of each set."""
    draw = np.random.default_rng(0)
    client.mkdir("bench")
    for number in range(20):
        shard = draw.integers(0, 4, SHARD, np.uint16).tobytes()
        for name in ("large", "small")[: 1 + (number < 2)]:
            client.pipe(f"bench/{name}/{number:02}.bin", shard)
    for number in range(4):
        with tarfile.open(fileobj=(shard := io.BytesIO()), mode="w") as archive:
            for sample in range(64):
                image = io.BytesIO()  # About the 110 KB of ImageNet's.
                Image.fromarray(draw.integers(0, 256, (192, 192, 3), np.uint8)).save(image, "PNG")
                for suffix, content in (("png", image.getvalue()), ("cls", b"%d" % (sample % 4))):
                    member = tarfile.TarInfo(f"{number}-{sample:02}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
        client.pipe(f"bench/tars/{number}.tar", shard.getvalue())
    return {name: client.du(f"bench/{name}") for name in ("small", "tars")}


def train(run, data, *overrides, ranks=1):
    """Runs the command, and returns the seconds to its first step."""
    seen = len(run.lines("metrics.jsonl"))
    node = tempfile.mkdtemp(dir=run.path.parent)
    places = (f"data.path=s3://bench/{data}", f"data.cache={run.path}.cache")
    start = time.time()
    line = run.arguments(*places, f"data.node_cache={node}", *overrides, ranks=ranks)
    command(PITSTOP, *line, cwd=None)
    return run.lines("metrics.jsonl")[seen]["time"] - start


def starts(new_run, rounds):
    """For each set, the seconds to the first step of a new run and of a resumed one."""
    seconds = {name: ([], []) for name in ("small", "large")}
    recipe = (*MODEL, *TOKENS, "train.global_batch=8", "train.steps=1000")
    for name, step in [("small", 5), ("large", 50)] * rounds:
        run = new_run()
        for values, stop in zip(seconds[name], (step, step + 1), strict=True):
            values.append(train(run, name, *recipe, f"train.stop_at={stop}"))
    return seconds["small"], seconds["large"]


def epoch_bytes(run, proxy, data, *recipe):
    """What two ranks fetch from the command to the end of one epoch, with no cache to help."""
    proxy.bytes = 0
    once = ("data.val_fraction=0", "train.epochs=1", "data.node_cache_gib=0")
    train(run, data, *recipe, *once, ranks=2)
    return proxy.bytes


def data_wait(run):
    """The share of data wait, and the seconds of a step."""
    train(run, "large", *MODEL, *TOKENS, "train.global_batch=32", "train.steps=150")
    seconds = run.lines("ledger.jsonl")[-1]["seconds"]
    total = seconds["data_wait"] + seconds["training"]
    return seconds["data_wait"] / total, total / 149


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        report = sys.stdout
        stack.enter_context(contextlib.redirect_stdout(None))  # The server's log.
        client, port = stack.enter_context(stores.s3(stores.minio, scratch))
        sizes = fill(client)
        proxy = stack.enter_context(stores.Proxy(port))
        proxy.latency = 0.05
        os.environ.update(
            stores.s3_variables(proxy.port), OMP_NUM_THREADS="1"
        )  # The server needs a core.

        def new_run():
            return Run(tempfile.mkdtemp(dir=scratch))

        def row(*cells):
            print(f"| {' | '.join(cells)} |", file=report, flush=True)

        row("", "Measured", "Target")
        row("---", "---", "---")
        titles = ("First step, for 10 times the data", "Resume, also at 10 times the position")
        for title, small, large in zip(titles, *starts(new_run, rounds), strict=True):
            ratio = statistics.median(b / a for a, b in zip(small, large, strict=True))
            row(title, f"{ratio:.2f}: {spread(large)} s over {spread(small)} s", "1.2")
        share, step = data_wait(new_run())
        row("Data wait", f"{share:.1%} of a step of {1e3 * step:.0f} ms", "2%")
        windows = (*TOKENS, *IDLE, "data.context=4096", "train.global_batch=64")
        images = ("model=cnn", "data=webdataset", "data.image_size=16", "train.global_batch=32")
        for title, data, recipe in (
            ("token files", "small", windows),
            ("tar shards", "tars", images),
        ):
            fetched = epoch_bytes(new_run(), proxy, data, *recipe)
            row(
                f"Bytes of an epoch over those of the {title}",
                f"{fetched / sizes[data]:.2f}",
                "1.2",
            )


if __name__ == "__main__":
    main()
