"""The 1B recipe, or the one that `model=` names, beside a plain loop, on all GPUs of this machine.

They train on random tokens. Two would not fit a GPU at once, so they run one after another.
"""

import argparse
import contextlib
import itertools
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from figures import spread
from testbed.helpers import Run, started, torchrun, until

from trainer.config.compose import compose

PLAIN = Path(__file__).with_name("mfu_plain.py")
PITSTOP = (sys.executable, "-m", "launch")
TOKENS_A_GPU = 1 << 16
LOG_EVERY = 2
ROWS = 9
# For all contenders together, so that the command ends within 10 minutes.
SECONDS = 560
# What other trainers publish for each H100 of 8: the recipe of the same shape and context, the
# trainer and its settings, and the tokens a second. They count MFU in ways of their own.
PUBLISHED = [
    ("llama_8b", "torchtitan's benchmarks: bf16, on cards capped at 500 W", 6_667),
    ("llama_8b", "Megatron-Bridge's performance archive: FP8", 14_451),
    ("qwen3_30b_a3b", "NeMo Automodel's performance summary: bf16, forced balance", 12_040),
]


def rows_of(line, run, deadline):
    """None if it fails or time runs out. It is ended once it has logged enough, before it saves."""
    log = run.path.with_suffix(".log")

    def ended():
        return len(run.rows()) >= ROWS or process.poll() is not None or time.monotonic() > deadline

    with contextlib.redirect_stdout(None), started(*line, log=log) as process:
        until(ended, math.inf, pause=0.5)
    if len(run.rows()) < ROWS:
        print(log.read_text(), file=sys.stderr)
        return None
    return run.rows()[2:ROWS]  # The first ones compile.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "overrides", nargs="*", help="of the recipe; with a smaller model, a CPU will do"
    )
    parser.add_argument("--alone", action="store_true", help="only Pitstop, for tuning")
    parser.add_argument("--keep", help="a folder to leave the runs in, with their logs and traces")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all contenders")
    arguments = parser.parse_intermixed_args()
    deadline = time.monotonic() + arguments.seconds
    extra = arguments.overrides
    gpus = torch.cuda.device_count()
    if not gpus and not extra:
        sys.exit("this machine shows no GPU")
    ranks = gpus or 1
    with tempfile.TemporaryDirectory() as scratch:
        model = next((word for word in extra if word.startswith("model=")), "model=llama_1b")
        extra = [word for word in extra if word != model]
        sequences = max(1, TOKENS_A_GPU // compose([model, "data.path=x"]).model.context)
        recipe = [model, f"train.global_batch={sequences * ranks}", "eval.every=0"]
        recipe += ["data=tokens", f"data.path={scratch}/tokens.npy", f"log.every={LOG_EVERY}"]
        recipe += ["checkpoint.every=0", "train.device=auto", *extra]
        config = compose([*recipe, "data.vocab_size=2"])
        vocabulary = config.model.vocab_size
        tokens = config.train.global_batch * config.model.context
        recipe.append(f"data.vocab_size={vocabulary}")
        np.save(
            config.data.path,
            np.random.default_rng(0).integers(vocabulary, size=1 << 22, dtype="i4"),
        )

        def ours(*more):
            return lambda run: [*PITSTOP, *run.arguments(*recipe, *more, ranks=ranks)]

        def plain(mode):
            return lambda run: torchrun(ranks, PLAIN, mode, run.path / "metrics.jsonl", *recipe)

        contenders = {"Pitstop": ours()}
        if model == "model=llama_1b":  # The larger ones do not fit a GPU without sharding.
            contenders["Plain loop"] = plain("eager")
            contenders |= {"Plain loop, compiled": plain("compiled")} if gpus else {}
        if gpus and torch.cuda.get_device_capability() >= (8, 9):
            contenders["Pitstop, float8"] = ours("train.float8=true")
        if gpus and not gpus % 2:  # Last, as async TP has not run on real GPUs and might hang.
            split = ("strategy=fsdp", "strategy.tp=2")
            contenders["Pitstop, tp=2"] = ours(*split)
            contenders["Pitstop, async tp=2"] = ours(*split, "strategy.async_tp=true")
        print(f"{ranks} x {torch.cuda.get_device_name() if gpus else 'CPU'}\n")
        print("| | Tokens/s a GPU | MFU, of the 16-bit peak |\n|---|---|---|")
        share = None
        for name, line in itertools.islice(contenders.items(), 1 if arguments.alone else None):
            run = Run(tempfile.mkdtemp(prefix="run-", dir=arguments.keep or scratch))
            if not (rows := rows_of(line(run), run, deadline)):
                print(f"| {name} | did not finish | |", flush=True)
                if not share:
                    sys.exit(1)
                continue
            share = share or rows[0]["mfu"] / rows[0]["tokens_per_s"] * ranks
            rates = [
                LOG_EVERY * tokens / ranks / (b["time"] - a["time"])
                for a, b in itertools.pairwise(rows)
            ]
            print(
                f"| {name} | {spread(rates, 0)} | {share * statistics.median(rates):.1%} |",
                flush=True,
            )
    print("\n| Published for H100s | Compare with | Tokens/s a GPU |\n|---|---|---|")
    for name, source, rate in PUBLISHED:
        ours_too = "the table above" if model == f"model={name}" else f"`ARGS=model={name}`"
        print(f"| {source} | {ours_too} | {rate:,} |")


if __name__ == "__main__":
    main()
