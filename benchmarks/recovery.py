"""What a failure costs: a killed worker, a lost node (as root), and a kill every 15 seconds."""

import argparse
import contextlib
import itertools
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers import PITSTOP, Run, started, torchrun, until
from hosts import Network

from trainer.run.lease import current_holder

# The Shakespeare recipe's model and batch.
RECIPE = ("experiment=demo", "model.layers=4", "train.global_batch=12", "eval.every=0")
ENDLESS = (*RECIPE, "train.steps=1000000")
STRATEGIES = {
    "DDP": ("strategy=ddp",),
    "FSDP": ("strategy=fsdp",),
    "ZeRO-2": ("strategy=deepspeed", "strategy.zero=2"),
}
FAST_TIMEOUT = "launch.node_timeout=2"
PERIOD, TURN = 15.0, 0.5


@contextlib.contextmanager
def training(*overrides: str, supervised: bool = True) -> Iterator[tuple]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(None):
        run = Run(Path(scratch, "run"))
        line = [PITSTOP, *run.arguments(*overrides, ranks=2)]
        if not supervised:
            tuned = ("--max-restarts=99", "--monitor-interval=0.01", "-m", "trainer")
            line = torchrun(2, *tuned, *run.arguments(*overrides, "checkpoint.every=20")[1:])
        with started(*line, log=Path(scratch, "log"), process_group=0) as process:
            yield run, process


def trained(run: Run) -> list[dict]:
    """Without a row that an attempt only writes for the one before."""
    return [row for row in run.lines("metrics.jsonl") if "samples_per_s" in row]


def outage(run: Run, strike) -> tuple[float, int]:
    """Seconds from the fault to the next finished step, and how many steps are taken again."""
    attempt, start = trained(run)[-1]["attempt"], time.time()
    strike()
    # Asleep, so that looking takes no core from the recovery.
    while not (after := [row for row in trained(run) if row["attempt"] > attempt]):
        time.sleep(1)
    before = [row["step"] for row in trained(run) if row["attempt"] == attempt]
    return after[0]["time"] - start, max(0, before[-1] + 1 - after[0]["step"])


def kill_one(run: Run, draw: random.Random) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(draw.choice(run.workers())["pid"], signal.SIGKILL)


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def worker(rounds: int) -> None:
    contenders = {"torchrun, DDP": ((), False)}
    contenders |= {f"Pitstop, {name}": (one, True) for name, one in STRATEGIES.items()}
    draw, results = random.Random(0), {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (strategy, supervised) in contenders.items():
            with training(*ENDLESS, *strategy, supervised=supervised) as (run, _):
                for _ in range(3):
                    run.advance()
                    time.sleep(draw.uniform(1, 2))
                    results[name].append(outage(run, lambda run=run: kill_one(run, draw)))
    print("| | Kill to next step (s) | Speed-up | Most steps repeated |\n|---|---|---|---|")
    stock = statistics.median(seconds for seconds, _ in results["torchrun, DDP"])
    for name, outages in results.items():
        seconds, repeated = zip(*outages, strict=True)
        speedup = f"{stock / statistics.median(seconds):.1f}" if contenders[name][1] else ""
        print(f"| {name} | {spread(seconds)} | {speedup} | {max(repeated)} |", flush=True)


def node(rounds: int) -> None:
    results = {"The coordinator's": [], "Another": []}
    nodes = ("launch.nodes=3", "launch.min_nodes=2", FAST_TIMEOUT)
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.redirect_stdout(None),
        Network(Path(scratch)) as network,
    ):
        run, hosts = Run(Path(scratch, "run")), []
        for which in [*results] * rounds:
            while len(hosts) < 3:
                hosts.append(network.add())
                hosts[-1].start(PITSTOP, *run.arguments(*ENDLESS, *nodes))
            until(lambda: len(run.advance(10)) == 3)
            leader = current_holder(run.path).host
            host = next(h for h in hosts if (h.name == leader) == (which != "Another"))
            hosts.remove(host)
            results[which].append(outage(run, lambda host=host: network.power_off(host))[0])
    print("| Node lost | Power-off to next step (s) |\n|---|---|")
    for which, seconds in results.items():
        print(f"| {which} | {spread(seconds)} |", flush=True)


def in_turns(overrides: tuple[str, ...]) -> tuple[float, int]:
    """An unbroken run's wall time over that of one with kills, and the number of kills.

    The machine's speed drifts by more than the kills cost. So both runs exist at once, and each is
    suspended while the other has its turn. A run's wall time is the sum of its turns.
    """
    with contextlib.ExitStack() as stack:
        runs, draw, kills = [], random.Random(0), 0
        for _ in range(2):
            run, process = stack.enter_context(training(*overrides))
            run.advance(1)
            os.killpg(process.pid, signal.SIGSTOP)
            runs.append((run, process, []))
        while live := [one for one in runs if one[1].poll() is None]:
            for run, process, turns in live:
                awake, start = sum(b - a for a, b in turns), time.time()
                os.killpg(process.pid, signal.SIGCONT)
                if run is runs[1][0] and awake > PERIOD * (kills + 0.5):
                    kill_one(run, draw)
                    kills += 1
                time.sleep(TURN)
                os.killpg(process.pid, signal.SIGSTOP)
                turns.append((start, time.time()))
        seconds = []
        for run, process, turns in runs:
            assert process.returncode == 0
            rows = trained(run)
            last = max(rows, key=lambda row: row["step"])
            seconds.append(sum(max(0, min(b, last["time"]) - a) for a, b in turns))
    return seconds[0] / seconds[1], kills


def goodput(rounds: int) -> None:
    print("| | Goodput (%) | Kills a run |\n|---|---|---|")
    for name, strategy in STRATEGIES.items():
        with training(*ENDLESS, *strategy) as (run, _):
            run.advance(40)
            pairs = itertools.pairwise(row["time"] for row in trained(run))
        steps = round(2.9 * PERIOD / statistics.median(b - a for a, b in pairs))
        results = [in_turns((*RECIPE, *strategy, f"train.steps={steps}")) for _ in range(rounds)]
        percent, kills = [100 * one for one, _ in results], ", ".join(str(n) for _, n in results)
        print(f"| {name} | {spread(percent)} | {kills} |", flush=True)


def main() -> None:
    parts = {"worker": worker, "node": node, "goodput": goodput}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options.rounds)
        print()


if __name__ == "__main__":
    main()
