"""The folder of one drill, through which its nodes talk, and what it reads of its two runs."""

import contextlib
import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from trainer.run.directory import RunDir
from trainer.run.records import JsonLines, Row, is_training_row
from trainer.utils.errors import FatalError, InputError

# The faults in their order, by the `cause` of the failure that each has to become.
FAULTS = {"crash": "killed rank", "hang": "hung rank", "node_lost": "lost node"}


@dataclass
class Fault:
    """A fault that has been caused, with as much of its recovery as is known."""

    cause: str
    # The last step that was logged, or None if the run logs none.
    step: int | None
    rank: int | None
    host: str
    # The size of `metrics.jsonl` at that moment.
    offset: int
    # For a lost node, how the run goes on: with a `spare`, `shrunk`, or with the node `replaced`.
    then: str | None = None
    # The seconds from the fault to its `failure` event, and to the end of the next step.
    noticed_seconds: float | None = None
    recovered_seconds: float | None = None
    # That next step, the steps that are taken twice, and the `source` of the `resume` event.
    next_step: int | None = None
    repeated: int | None = None
    source: str | None = None

    def __str__(self) -> str:
        return f"the {FAULTS[self.cause]}"


class DrillFolder:
    """The files of one drill. All of its nodes share them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.calm = RunDir(path / "calm")
        self.faulted = RunDir(path / "faulted")
        self.report = path / "report.json"
        # Each node's log, and its marks.
        self.nodes = path / "nodes"
        self._faults = JsonLines(path / "faults.jsonl")

    def create(self) -> None:
        """Makes the folder. Each node may call it."""
        self.nodes.mkdir(parents=True, exist_ok=True)
        self._faults.path.touch()  # NFS would remember for a while that it was missing.

    def record(self, fault: Fault) -> None:
        """Stores a fault, in place of an earlier record of it."""
        self._faults.append(asdict(fault))

    def faults(self) -> dict[str, Fault]:
        """The faults so far, by their cause."""
        return {row["cause"]: Fault(**row) for row, _ in self._faults.read()}

    def mark(self, node: str, stage: str) -> None:
        """Records that a node has reached `stage`."""
        (self.nodes / f"{node}.{stage}").touch()

    def marked(self, stage: str) -> int:
        """How many nodes have reached `stage`."""
        return len(list(self.nodes.glob(f"*.{stage}")))

    def record_error(self, error: FatalError) -> None:
        """Ends the drill on all nodes. The first error stays, since the others follow from it."""
        with contextlib.suppress(OSError), (self.nodes / "error.json").open("x") as file:
            json.dump([error.exit_code, str(error)], file)

    def error(self) -> FatalError | None:
        """The error with which a node has ended the drill, if one has."""
        for file in self.nodes.glob("*.json"):
            with contextlib.suppress(ValueError):  # It is being written.
                code, message = json.loads(file.read_text())
                return (InputError if code == InputError.exit_code else FatalError)(message)
        return None


def training_rows(run: RunDir, offset: int = 0) -> list[Row]:
    """The rows of the steps that a run has logged from `offset` on."""
    rows = (row for row, _ in run.metrics.read(offset) if {"step", "time"} <= row.keys())
    return list(filter(is_training_row, rows))


def logged_steps(run: RunDir) -> list[int]:
    """The steps that a run has logged, in order."""
    return sorted({row["step"] for row in training_rows(run)})


def events(run: RunDir, name: str, offset: int = 0) -> list[Row]:
    """A run's events called `name`, from `offset` on."""
    return [row for row, _ in run.events.read(offset) if row.get("event") == name]


def workers(run: RunDir) -> list[Row]:
    """The `worker_start` events of the latest attempt, or none while they are being written."""
    starts = events(run, "worker_start")
    latest = starts[-starts[-1]["rank"] - 1 :] if starts else []
    return latest if len(latest) == run.environment().get("hardware", {}).get("world_size") else []


def remove_weights(run: RunDir) -> None:
    """Removes what may be as large as the model, and keeps the logs and the metrics."""
    for folder in (run.checkpoints(None), run.hub):
        shutil.rmtree(folder, ignore_errors=True)
