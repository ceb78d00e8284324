"""What the loss of one of 3 nodes costs a sharded run that has no checkpoint yet. It needs root."""

import argparse
import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from recovery import ENDLESS, outage, recipe, trained
from testbed.helpers import Run, until
from testbed.hosts import Network
from testbed.nodes import Cluster

from trainer.checkpoint.snapshots.slots import LocalSlot

# Each engine, and the seconds from one loss to the next.
STRATEGIES = {
    "FSDP": (("strategy=fsdp",), 60),
    "ZeRO-3": (("strategy=deepspeed", "strategy.zero=3"), 20),
}
SETTINGS = ("launch.nodes=3", "launch.min_nodes=2", "launch.node_timeout=2", "checkpoint.every=0")
SPARES = 3


def snapshot_steps(nodes, host):
    """The steps of the two snapshots that a host holds, the older first."""
    steps = []
    for path in nodes.slots(host)[:2]:
        with path.open("rb") as file:
            steps.append(until(LocalSlot(file.fileno()).name).step)
    return sorted(steps)


def goodput(rows):
    """The time that the new steps take at the run's own pace, over the time that went by."""
    pairs = [(a, b) for a, b in itertools.pairwise(rows) if a["attempt"] == b["attempt"]]
    pace = statistics.mean(b["time"] - a["time"] for a, b in pairs)
    return pace * (rows[-1]["step"] - rows[0]["step"]) / (rows[-1]["time"] - rows[0]["time"])


def lose_nodes(nodes, name, period):
    """The spares replace the first three, and after the fourth the run shrinks."""
    run = nodes.run
    # The hosts' imports would take the cores that the others train on.
    until(lambda: run.step > 20, 600, pause=2)
    until(nodes.spares_are_idle, 600)
    began = time.time()
    for loss in range(SPARES + 1):
        time.sleep(max(0, began + (loss + 0.5) * period - time.time()))
        if loss == SPARES:
            rows = [row for row in trained(run) if began < row["time"] < began + loss * period]
            share = f"goodput with a node lost and replaced every {period} s: {goodput(rows):.1%}"
        members = [nodes.hosts[worker["host"]] for worker in run.workers()]
        leader = nodes.coordinator()
        victim = (
            leader if loss % 2 and leader in members else next(h for h in members if h != leader)
        )
        older, newer = snapshot_steps(nodes, victim)
        seconds, repeated = outage(run, lambda victim=victim: nodes.power_off(victim))
        which = "the coordinator's" if victim is leader else "another"
        then = "a spare" if loss < SPARES else "2 nodes"
        resume = run.events("resume")[-1]
        yield (
            f"| {name} | {which} | {then} | {seconds:.2f} | {older}, {newer} "
            f"| {resume['step']} ({resume['source']}) | {repeated} |"
        )
    yield share


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="Tiny Shakespeare")
    text = parser.parse_args().text
    print("| | Node lost | Goes on with | To next step (s) | Its snapshots | From | Repeated |")
    print("|---|---|---|---|---|---|---|")
    for name, (strategy, period) in STRATEGIES.items():
        with (
            tempfile.TemporaryDirectory() as scratch,
            contextlib.redirect_stdout(None),
            Network(Path(scratch)) as network,
        ):
            overrides = (*recipe(text), ENDLESS, *strategy)
            nodes = Cluster(network, Run(Path(scratch, "run")), overrides, SETTINGS)
            for _ in range(3 + SPARES):
                nodes.join()
            lines = list(lose_nodes(nodes, name, period))
        print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
