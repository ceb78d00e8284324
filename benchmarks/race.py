"""Times training scripts against each other on a machine whose speed drifts.

All contenders start once and stay alive, but only one runs at a time: the others are held with
SIGSTOP. Each appends `{"step": ..., "time": ...}` rows to a file, as Pitstop's `metrics.jsonl`
has them, so Pitstop is timed as users run it. A ratio compares turns of the same round.
"""

import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil


@dataclass
class Contender:
    name: str
    # What follows `python` or `torchrun`.
    arguments: list[str]
    ranks: int
    # Its folder, in which it writes metrics.jsonl.
    folder: Path
    step_seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    def start(self) -> None:
        launcher = [sys.executable]
        if self.ranks > 1:
            launcher += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            launcher += [f"--nproc-per-node={self.ranks}"]
        self.folder.mkdir(parents=True)
        with (self.folder / "output.log").open("w") as output:
            self._process = psutil.Popen(
                [*launcher, *self.arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "WANDB_MODE": "disabled"},
            )

    def turn(self, rows: int) -> float:
        """Seconds a step over `rows` rows. The row that spans the pause does not count."""
        self._each("resume")
        first = len(self._rows())
        while len(seen := self._rows()) <= first + rows:
            if self._process.poll() is not None:
                sys.exit(f"{self.name} ended early:\n{(self.folder / 'output.log').read_text()}")
            time.sleep(0.1)
        self._each("suspend")
        start, end = seen[first], seen[first + rows]
        return (end["time"] - start["time"]) / (end["step"] - start["step"])

    def stop(self) -> None:
        with contextlib.suppress(psutil.Error, OSError):
            ranks = self._process.children() if self.ranks > 1 else [self._process]
            self.peak_bytes = max(peak_resident_bytes(rank.pid) for rank in ranks)
        self._each("kill")

    def _rows(self) -> list[dict]:
        file = self.folder / "metrics.jsonl"
        return [json.loads(x) for x in file.read_text().split("\n")[:-1]] if file.exists() else []

    def _each(self, action: str) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self._process, *self._process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    getattr(process, action)()


def peak_resident_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def race(contenders: list[Contender], rounds: int, rows: int) -> None:
    with contextlib.ExitStack() as running:
        for contender in contenders:
            contender.start()
            running.callback(contender.stop)
            contender.turn(rows)  # Warm-up.
        order = random.Random(0)
        for _ in range(rounds):
            for contender in order.sample(contenders, len(contenders)):
                contender.step_seconds.append(contender.turn(rows))


def speedup(ours: Contender, other: Contender) -> tuple[float, float, float]:
    """How many times as fast `ours` is: the median over rounds, and its 95% bootstrap interval."""
    ratios = [b / a for a, b in zip(ours.step_seconds, other.step_seconds, strict=True)]
    draw = random.Random(0)
    medians = sorted(statistics.median(draw.choices(ratios, k=len(ratios))) for _ in range(2000))
    return statistics.median(ratios), medians[50], medians[-51]


def table(ours: Contender, others: list[Contender]) -> str:
    lines = [
        "| | Step (ms) | Pitstop's speed-up (95% interval) | Peak MiB a rank | Pitstop's share |",
        "|---|---|---|---|---|",
    ]
    for other in [ours, *others]:
        ratio = "{:.2f} ({:.2f} to {:.2f})".format(*speedup(ours, other))
        share = f"{ours.peak_bytes / other.peak_bytes:.2f}"
        cells = [
            other.name,
            f"{statistics.median(other.step_seconds) * 1e3:.1f}",
            "" if other is ours else ratio,
            f"{other.peak_bytes / 2**20:.0f}",
            "" if other is ours else share,
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
