"""Starts and ends the trackers. Each is a process that follows `metrics.jsonl`.

Training never talks to them, so one that hangs or dies can neither stall nor fail it.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trainer.config.schema.training import LogConfig, WandbConfig
from trainer.run.directory import RunDir
from trainer.utils import extras
from trainer.utils.channel import SECRET_VARIABLE

_LONGEST_PAUSE = 600


def wandb_may_be_on(config: WandbConfig) -> bool:
    """Whether to start W&B's tracker, in which wandb itself then decides what `auto` means.

    Importing wandb takes seconds, which is spared where it has never been set up.
    """
    if config.mode != "auto":
        return config.mode != "disabled"
    if any(name.startswith("WANDB_") for name in os.environ):
        return True
    folders = ("wandb", ".wandb", "~/.config/wandb")
    if any(os.path.isdir(os.path.expanduser(folder)) for folder in folders):  # noqa: PTH111, PTH112
        return True
    with contextlib.suppress(OSError, RuntimeError):
        return b"wandb" in Path(os.environ.get("NETRC", "~/.netrc")).expanduser().read_bytes()
    return False


def enabled_trackers(log: LogConfig, wandb: WandbConfig) -> list[str]:
    """Returns the names of the trackers that are turned on.

    It refuses one whose extra is missing.
    """
    if log.tensorboard:
        extras.check("tensorboard", "log.tensorboard=true")
    if log.prometheus_port:
        extras.check("prometheus_client", "log.prometheus_port")
    wanted = {
        "wandb": wandb_may_be_on(wandb),
        "tensorboard": log.tensorboard,
        "prometheus": log.prometheus_port,
    }
    return [name for name, on in wanted.items() if on]


class _Follower:
    """One tracker's process. If it dies, the next one goes on at the row that it had reached."""

    def __init__(self, name: str, run: RunDir, attempt: int) -> None:
        self.name = name
        self.run = run
        self.log = run.log(name, attempt)
        # The process keeps its offset in `metrics.jsonl` here.
        self.offset = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.offset.write(run.metrics.end().to_bytes(8))
        self.process: subprocess.Popen[bytes] | None = None
        self.deaths = 0
        self.due_at = 0.0
        self.start()

    def start(self) -> None:
        command = [sys.executable, "-P", "-m", "trainer.telemetry.follower", self.name]
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                [*command, str(self.run.path.absolute()), str(self.offset.fileno())],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[self.offset.fileno()],
                start_new_session=True,
                env={name: value for name, value in os.environ.items() if name != SECRET_VARIABLE},
            )

    def bury(self, what: str) -> str:
        """Ends what is left of the process, and returns a line that says `what` it did."""
        assert self.process
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
        self.process = None
        self.due_at = time.monotonic() + min(4**self.deaths - 1, _LONGEST_PAUSE)
        self.deaths += 1
        return f"the {self.name} tracker {what}; metrics.jsonl has every row. See {self.log}"


class Trackers:
    """The running tracker processes, each of which gets the rows written from its start on."""

    def __init__(self, names: list[str], run: RunDir, attempt: int) -> None:
        self._followers = [_Follower(name, run, attempt) for name in names]

    def revive(self, at_once: bool = False) -> list[str]:
        """Starts dead trackers again, after ever longer pauses. Returns a line for each death."""
        lines = []
        for follower in self._followers:
            if follower.process and follower.process.poll():
                lines.append(follower.bury("stopped, and is started again"))
            if not follower.process and (at_once or time.monotonic() >= follower.due_at):
                with contextlib.suppress(OSError):  # The disk may be full.
                    follower.start()
        return lines

    def close(self, exit_code: int, timeout: float) -> list[str]:
        """Tells the trackers how the run has ended, and gives them `timeout` seconds to finish.

        Returns a line for each that fails.
        """
        lines = self.revive(at_once=True)
        deadline = time.monotonic() + timeout
        for follower in self._followers:
            if process := follower.process:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    left = max(0.01, deadline - time.monotonic())
                    process.communicate(bytes([exit_code]), timeout=left)
                if (code := process.poll()) != 0:
                    lines.append(follower.bury("stopped" if code else "did not finish in time"))
            follower.offset.close()
        return lines
