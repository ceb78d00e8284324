"""The planner's memory beside real CPU ranks and beside rehearsals, and what those take."""

import json
import os
import subprocess
import sys
import time

from memory import measure

from launch.planner.request import PlanRequest
from launch.supervisor import fork_server
from launch.supervisor.ranks import run_ranks
from trainer.config.compose import merge_config
from trainer.health.failures import Failure
from trainer.planning import ranking

SMALL = (
    "experiment=demo data.pattern=abc.py model=llama model.layers=4 model.width=384 "
    "model.context=8 train.global_batch=4 train.micro_batch=1 train.device=cpu launch.nproc=2"
)
STATES = [
    "ddp",
    "fsdp strategy.tp=1 strategy.pp=1",
    "fsdp strategy.tp=2",
    "fsdp strategy.pp=2 strategy.schedule=1f1b",
    *(f"deepspeed strategy.zero={zero} strategy.tp=1 strategy.pp=1" for zero in (1, 2, 3)),
    "deepspeed strategy.zero=1 strategy.tp=2",
    "deepspeed strategy.zero=1 strategy.pp=2",
    "deepspeed strategy.zero=2 strategy.tp=1 train.precision=bf16",
    "deepspeed strategy.zero=3 train.precision=bf16",
]
REHEARSALS = [
    "model=gpt2_124m strategy=ddp",
    "model=llama_1b cluster.gpus=1",
    "model=llama_8b",
    "model=llama_8b train.micro_batch=2 strategy.tp=1",
    "model=llama_8b cluster.gpus=16 strategy.tp=2 strategy.pp=2",
    "model=llama_70b cluster.gpus=128",
    "model=resnet50",
    "model=gpt3_175b",
    "model=gpt3_175b strategy=fsdp strategy.tp=8 strategy.pp=8 strategy.schedule=1f1b",
]


def state_error(strategy):
    """The estimate over the live tensors of the fullest rank, less 1."""
    overrides = f"{SMALL} strategy={strategy}".split()
    results = run_ranks(2, measure, overrides)
    assert not isinstance(results, Failure), results.traceback or results.reason
    layout = ranking.ranked(PlanRequest(merge_config(overrides)).job())[0]
    return ranking.estimate_run(layout).state_gib * 2**30 / max(held for _, held, _ in results) - 1


def plan(*arguments):
    """With its seconds, and its peak resident GiB."""
    start = time.monotonic()
    line = [sys.executable, "-m", "launch", "plan", "--json", *arguments]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        found = json.load(process.stdout)
        peak = os.wait4(process.pid, 0)[2].ru_maxrss / 2**20
    return found, time.monotonic() - start, peak


def main():
    print(f"The 175B recipe plans in {plan('model=gpt3_175b')[1]:.1f} s.\n")
    print("| Rehearsal on H100s | Peak GiB | The estimate's error | Seconds | Its own GiB |")
    print("|---|---|---|---|---|")
    for overrides in REHEARSALS:
        found, seconds, own = plan("--rehearse", "cluster=h100", *overrides.split())
        peak, estimate = (found["rehearsal"][key] for key in ("memory_gib", "estimated_gib"))
        cells = f"{peak:.1f} | {estimate / peak - 1:+.0%} | {seconds:.0f} | {own:.1f}"
        print(f"| `{overrides}` | {cells} |", flush=True)
    fork_server.start("fsdp", "deepspeed")
    print("\n| State on 2 real ranks | The estimate's error |\n|---|---|")
    for strategy in STATES:
        print(f"| `strategy={strategy}` | {state_error(strategy):+.1%} |", flush=True)


if __name__ == "__main__":
    main()
