"""What a failure costs: a killed worker, a kill every 15 seconds, and the snapshots against it."""

import argparse
import contextlib
import functools
import os
import random
import signal
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from figures import draw, spread
from testbed.helpers import PITSTOP, Run, started, torchrun, until

from trainer.run.directory import RunDir

ENDLESS = "train.steps=1000000"
PEER = Path(__file__).with_name("recovery_peers.py")
# `make bench` makes this environment.
PEERS_BIN = Path(sys.prefix, "peers", "bin")
TUNED = ("--max-restarts=99", "--monitor-interval=0.01")
KILLS = 3
STRATEGIES = {
    "DDP": ("strategy=ddp",),
    "FSDP": ("strategy=fsdp",),
    "ZeRO-2": ("strategy=deepspeed", "strategy.zero=2"),
}
PERIOD = 15.0
# Long enough for a rank to notice that it was suspended, or its timers would run twice as fast.
TURN = 1.25


def recipe(text: str) -> tuple[str, ...]:
    return ("experiment=shakespeare", f"data.path={text}", "eval.every=0")


@contextlib.contextmanager
def training(*overrides: str, nodes: int = 1) -> Iterator[tuple]:
    """A run on 2 ranks, and its supervisors."""
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(contextlib.redirect_stdout(None))
        run = Run(Path(scratch, "run"))
        several = (f"launch.nodes={nodes}", "launch.address=127.0.0.1") if nodes > 1 else ()
        line = [PITSTOP, *run.arguments(*overrides, *several, ranks=2 // nodes)]
        options = {"log": Path(scratch, "log"), "process_group": 0, "env": {"OMP_NUM_THREADS": "1"}}
        yield run, [stack.enter_context(started(*line, **options)) for _ in range(nodes)]


def trained(run: Run) -> list[dict]:
    """Without a row that an attempt only writes for the one before."""
    return [row for row in run.lines("metrics.jsonl") if "samples_per_s" in row]


def outage(run: Run, strike) -> tuple[float, int]:
    """Seconds from the fault to the next finished step, and how many steps are taken again."""
    attempt = trained(run)[-1]["attempt"]
    start = time.time()
    strike()
    # Asleep, so that looking takes no core from the recovery.
    while not (after := [row for row in trained(run) if row["attempt"] > attempt]):
        time.sleep(1)
    before = [row["step"] for row in trained(run) if row["attempt"] == attempt]
    return after[0]["time"] - start, max(0, before[-1] + 1 - after[0]["step"])


def kill_one(run: Run, chance: random.Random) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(chance.choice(run.workers())["pid"], signal.SIGKILL)


def our_outages(text: str, strategy: tuple[str, ...], chance: random.Random) -> Iterator[tuple]:
    with training(*recipe(text), ENDLESS, *strategy) as (run, _):
        for _ in range(KILLS):
            run.advance()
            time.sleep(chance.uniform(1, 2))
            yield outage(run, lambda: kill_one(run, chance))


def peer_commands(name: str, text: str, folder: Path, port: int) -> list[list]:
    if name == "torchrun":
        return [torchrun(2, *TUNED, PEER, "checkpoints", text, folder)]
    if name == "ft_launcher":
        meeting = (
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{port}",
            "--local-addr=127.0.0.1",
        )
        own = ("--nproc-per-node=2", "--ignore-missing-fault-tol-cfg", *meeting, *TUNED)
        return [[PEERS_BIN / name, *own, PEER, "checkpoints", text, folder]]
    quick = ("--quorum_tick_ms=10", "--join_timeout_ms=100", "--heartbeat_timeout_ms=500")
    lighthouse = [PEERS_BIN / "torchft_lighthouse", f"--bind=127.0.0.1:{port}", "--min_replicas=1"]
    replica = [PEERS_BIN / "python", *torchrun(1, *TUNED, PEER, name, text, folder)[1:]]
    return [[*lighthouse, *quick], replica, replica]


def peer_outages(text: str, name: str, chance: random.Random) -> Iterator[tuple]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {"TORCHFT_LIGHTHOUSE": f"http://127.0.0.1:{port}", "OMP_NUM_THREADS": "1"}
    settings["GLOO_SOCKET_IFNAME"] = "lo"
    if name != "torchft":  # Otherwise ranks read the addresses of the attempt before, and may hang.
        settings["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    with contextlib.ExitStack() as stack:
        run = Run(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(contextlib.redirect_stdout(None))
        for line in peer_commands(name, text, run.path, port):
            stack.enter_context(started(*line, log=run.path / "log", env=settings))

        def whole_steps(leaving_out=()):
            return [
                r
                for r in run.lines("steps.jsonl")
                if r["ranks"] == 2 and r["pid"] not in leaving_out
            ]

        until(lambda: len(whole_steps()) > 60, pause=0.5)
        for _ in range(KILLS):
            time.sleep(chance.uniform(1, 2))
            before = whole_steps()
            start = time.time()
            old = {row["pid"] for row in before}
            os.kill(chance.choice(sorted({row["pid"] for row in before[-6:]})), signal.SIGKILL)
            first = until(lambda old=old: whole_steps(old), pause=1)[0]
            yield first["time"] - start, max(0, before[-1]["step"] + 1 - first["step"])


def worker(text: str, rounds: int) -> None:
    contenders = {f"Pitstop, {name}": (our_outages, one) for name, one in STRATEGIES.items()}
    contenders |= {name: (peer_outages, name) for name in ("torchrun", "ft_launcher", "torchft")}
    chance = random.Random(0)
    results = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (outages, which) in contenders.items():
            results[name] += outages(text, which, chance)
    seconds = {name: [one for one, _ in outages] for name, outages in results.items()}
    print("| | Kill to next whole step (s) | Speed-up over torchrun | Most steps repeated |")
    print("|---|---|---|---|")
    for name, outages in results.items():
        speedup = statistics.median(seconds["torchrun"]) / statistics.median(seconds[name])
        cells = f"{spread(seconds[name])} | {speedup:.1f} | {max(n for _, n in outages)}"
        print(f"| {name} | {cells} |", flush=True)
    draw("recovery", "Seconds", {"From a worker's kill to the next whole step": seconds})


def steps_in_turns(contenders: list[tuple], strike=lambda: None) -> list[int]:
    """How far each run gets in the same time. The last one is struck every 15 s of that.

    The machine's speed drifts by more than is to be measured. So the runs exist at once, and each
    is suspended while another has its turn. A contender is a run and the processes that train it.
    """
    before = [RunDir(run.path).metrics.last()["step"] for run, _ in contenders]
    kills = 0
    for turn in range(round(KILLS * PERIOD / TURN)):
        for run, processes in contenders:
            signal_all(processes, signal.SIGCONT)
            end = time.monotonic() + TURN
            if run is contenders[-1][0] and turn * TURN > PERIOD * (kills + 0.5):
                time.sleep(random.uniform(0, TURN / 2))
                strike()
                kills += 1
            time.sleep(end - time.monotonic())
            signal_all(processes, signal.SIGSTOP)
    after = [RunDir(run.path).metrics.last()["step"] for run, _ in contenders]
    return [last - first for first, last in zip(before, after, strict=True)]


def signal_all(processes: list, number: int) -> None:
    for process in processes:
        os.killpg(process.pid, number)


def warmed_up(stack: contextlib.ExitStack, settings: list[tuple], nodes: int = 1) -> list[tuple]:
    """Starts a run with each of the settings, and suspends them once they have taken some steps."""
    contenders = [stack.enter_context(training(*one, ENDLESS, nodes=nodes)) for one in settings]
    for run, processes in contenders:
        until(lambda run=run: run.step > 20, pause=0.5)
        signal_all(processes, signal.SIGSTOP)
    return contenders


def goodput(text: str, rounds: int) -> None:
    print("| | Goodput (%) |\n|---|---|")
    chance = random.Random(0)
    for name, strategy in STRATEGIES.items():
        with contextlib.ExitStack() as stack:
            contenders = warmed_up(stack, [(*recipe(text), *strategy)] * 2)
            strike = functools.partial(kill_one, contenders[-1][0], chance)
            steps = [steps_in_turns(contenders, strike) for _ in range(rounds)]
        print(
            f"| {name} | {spread([100 * ours / whole for whole, ours in steps], 1)} |", flush=True
        )


def snapshots(text: str, rounds: int) -> None:
    sharded = (*recipe(text), "strategy=fsdp")
    with contextlib.ExitStack() as stack:
        contenders = warmed_up(stack, [(*sharded, "launch.snapshot_gib=0"), sharded], nodes=2)
        steps = [steps_in_turns(contenders) for _ in range(rounds)]
    cost = spread([100 * (1 - ours / without) for without, ours in steps], 1)
    print(f"snapshots with a copy on the other of 2 nodes take {cost} % of the time")


def main() -> None:
    parts = {"worker": worker, "goodput": goodput, "snapshots": snapshots}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="Tiny Shakespeare")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options.text, options.rounds)
        print()


if __name__ == "__main__":
    main()
