"""What `attach` saves after a kill, and what it costs without one, against torchrun."""

import argparse
import contextlib
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from figures import spread
from recovery import KILLS, TUNED, TURN
from testbed.helpers import PITSTOP, Run, family, started, torchrun, until

SCRIPT = Path(__file__).with_name("attach_scripts.py")
KINDS = ("loop", "Trainer", "Lightning")
TURNS = 20


@contextlib.contextmanager
def training(kind: str, mode: str, text: str) -> Iterator[tuple[Run, psutil.Process]]:
    """A script on 2 ranks that has taken some steps, and its launcher."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        script = (SCRIPT, kind, mode, text, folder)
        ours = (PITSTOP, "exec", "launch.nproc=2", f"run.dir={folder}/run", "wandb.mode=disabled")
        line = (*ours, "--", sys.executable, *script)
        env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        if mode == "plain":
            line = torchrun(2, *script)
        elif mode == "batch":  # Scheduled as `attach` has CPU ranks scheduled.
            line = ("chrt", "--batch", "0", *torchrun(2, *script))
        elif mode == "checkpoints":
            line = torchrun(2, *TUNED, *script)
            # Otherwise ranks read the addresses of the attempt before, and may hang.
            env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        run = Run(folder)
        with started(*line, log=Path(folder, "log"), env=env) as launcher:
            until(lambda: len(run.lines("steps.jsonl")) > 200, pause=0.5)
            yield run, launcher


def outages(kind: str, mode: str, text: str, chance: random.Random) -> Iterator[tuple[float, int]]:
    """Seconds from each kill to the next finished step, and how many steps are taken again."""
    with training(kind, mode, text) as (run, _):
        for _ in range(KILLS):
            time.sleep(chance.uniform(2, 3))
            before = run.lines("steps.jsonl")
            old = {row["pid"] for row in before}
            start = time.time()
            os.kill(chance.choice(before[-2:])["pid"], signal.SIGKILL)

            def new(old: set[int] = old) -> list[dict]:
                return [row for row in run.lines("steps.jsonl") if row["pid"] not in old]

            first = until(new, pause=1)[0]
            yield first["time"] - start, max(0, before[-1]["step"] + 1 - first["step"])


def kills(text: str, rounds: int) -> None:
    print(
        "| | torchrun (s) | `attach` (s) | Speed-up | Most steps repeated |\n|---|---|---|---|---|"
    )
    chance = random.Random(0)
    for kind in KINDS:
        results: dict[str, list] = {"checkpoints": [], "attached": []}
        for _ in range(rounds):
            for mode, found in results.items():
                found += outages(kind, mode, text, chance)
        theirs, ours = ([seconds for seconds, _ in found] for found in results.values())
        repeated = " and ".join(str(max(n for _, n in found)) for found in results.values())
        speedup = statistics.median(theirs) / statistics.median(ours)
        print(
            f"| {kind} | {spread(theirs)} | {spread(ours)} | {speedup:.1f} | {repeated} |",
            flush=True,
        )


def cost(text: str, rounds: int) -> None:
    """The runs exist at once, and each is suspended while another has its turn."""
    print("\n| Time added (%) | To torchrun | To torchrun with batch scheduling |\n|---|---|---|")
    for kind in KINDS:
        added = []
        for _ in range(rounds):
            with contextlib.ExitStack() as stack:
                contenders = []
                for mode in ("plain", "batch", "attached"):
                    run, launcher = stack.enter_context(training(kind, mode, text))
                    contenders.append((run, family(launcher)))
                    signal_all(contenders[-1][1], signal.SIGSTOP)
                before = [len(run.lines("steps.jsonl")) for run, _ in contenders]
                for _ in range(TURNS):
                    for _, processes in contenders:
                        signal_all(processes[::-1], signal.SIGCONT)
                        time.sleep(TURN)
                        signal_all(processes, signal.SIGSTOP)
                after = [len(run.lines("steps.jsonl")) for run, _ in contenders]
                *theirs, ours = (end - start for start, end in zip(before, after, strict=True))
                added.append([100 * (steps / ours - 1) for steps in theirs])
        plain, batch = zip(*added, strict=True)
        print(f"| {kind} | {spread(plain, 1)} | {spread(batch, 1)} |", flush=True)


def signal_all(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["kills", "cost"])
    options = parser.parse_args()
    for part in (kills, cost):
        if options.only in (None, part.__name__):
            part(str(Path(options.text).resolve()), options.rounds)
