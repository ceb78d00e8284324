"""Passes messages between the supervisor and a script that has called `attach`."""

import contextlib
import faulthandler
import os
import secrets
import signal
import socket
import struct
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import sendfds
from pathlib import Path
from typing import Any

from launch.workloads.child import Zygote
from trainer.config.schema import CommandConfig
from trainer.health.failures import Failure
from trainer.health.heartbeat import UNWATCHED, Heartbeat
from trainer.health.rank_status import RankStatus
from trainer.run.directory import Attempt
from trainer.scripts.link import Terms
from trainer.training.supervision import Supervision
from trainer.utils.errors import InputError
from trainer.utils.signals import STACKS_SIGNAL

_CREDENTIALS = struct.Struct("3i")
_PASSED_ON = (
    *("fence", "memory", "failures", "seconds", "proven"),
    *("launched_at", "began", "has_trained"),
)
_FLIGHT_RECORD_SECONDS = 5.0


class _RelayedHeartbeat(Heartbeat):
    """The script's heartbeat. While no reading comes, the last one grows older."""

    def __init__(self) -> None:
        super().__init__()
        self.take(RankStatus())

    def take(self, status: RankStatus) -> None:
        self.step = max(self.step, status.step)
        self.latest = (status, self._clock())

    def read(self) -> RankStatus:
        status, heard_at = self.latest
        return replace(status, step=self.step, idle=status.idle + self._clock() - heard_at)


class Relay:
    """Listens for one script of our own user, and then stands in for it."""

    def __init__(self, supervision: Supervision, zygote: Zygote | None) -> None:
        self.supervision = supervision
        self.zygote = zygote
        self.name = f"pitstop-{secrets.token_hex(8)}"
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(f"\0{self.name}")
        self.listener.listen()
        self.pipe: Connection | None = None
        self.is_attached = False
        # How the script has said that it ends.
        self.failure: Failure | None = None
        self.is_interrupted = False
        self._heartbeat = _RelayedHeartbeat()
        self._orders: dict[str, Any] = {}

    @property
    def is_watched(self) -> bool:
        """Whether the script is where a hang would be noticed, as in its loop."""
        return bool(self.pipe) and self._heartbeat.latest[0].allowed < UNWATCHED

    def accept(self, config: CommandConfig, attempt: Attempt, secret: str) -> None:
        """Answers a call of `attach`."""
        channel, _ = self.listener.accept()
        with channel, contextlib.suppress(OSError):
            credentials = channel.getsockopt(
                socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
            )
            pid, user, _ = _CREDENTIALS.unpack(credentials)
            if user != os.geteuid():
                return
            pipe = Connection(os.dup(channel.fileno()))
            if self.is_attached:
                pipe.send(InputError("another process of this rank has called attach already"))
                return
            supervision = self.supervision
            own = supervision.heartbeat
            fields = {name: getattr(supervision, name) for name in _PASSED_ON}
            pipe.send(
                Terms(config, attempt, secret, fields, (own.timeout, own.patience, own.earlier))
            )
            files: list[Any] = [supervision.stacks, supervision.scratch]
            sendfds(channel, [*files, *supervision.memory.descriptors])
            self.pipe = pipe
            self.is_attached = True
            self._orders = {"stop": False, "servers": fields["memory"].servers}
            supervision.heartbeat = self._heartbeat
            supervision.tell("attached", None)
            faulthandler.unregister(STACKS_SIGNAL)
            signal.signal(STACKS_SIGNAL, _passing_on_to(pid))

    def receive(self) -> None:
        """Takes in the script's next message."""
        assert self.pipe
        try:
            kind, value = self.pipe.recv()
        except (EOFError, OSError):
            self.pipe = None
            self._heartbeat.take(RankStatus(allowed=UNWATCHED))
            return
        if kind == "reading":
            self._heartbeat.take(RankStatus(**value))
        elif kind == "step":
            self._heartbeat.step = value
        elif kind == "failed":
            self.failure = value
        elif kind == "interrupted":
            self.is_interrupted = True
        elif kind == "modules" and self.zygote:
            with contextlib.suppress(OSError):
                self.zygote.ask("learn", value).close()
        elif kind in ("gpu", "sizes", "unsaved"):
            self.supervision.tell(kind, value)

    def pass_orders_on(self) -> None:
        """Tells the script of a stop, and of spares that have come or gone."""
        orders = {"stop": self.supervision.stop.raised, "servers": self.supervision.memory.servers}
        for order, argument in orders.items():
            if self.pipe and self._orders[order] != argument:
                self._send(order, argument)
        self._orders = orders

    def fetch_flight_record(self, path: Path, has_ended: Callable[[], bool]) -> None:
        """Has the script write NCCL's flight record, after which it exits."""
        if self.pipe:
            self._send("halt", path)
            deadline = time.monotonic() + _FLIGHT_RECORD_SECONDS
            while time.monotonic() < deadline and not has_ended():
                time.sleep(0.01)

    def _send(self, order: str, argument: Any) -> None:
        with contextlib.suppress(OSError, AttributeError):
            self.pipe.send((order, argument))  # type: ignore[union-attr]


def _passing_on_to(pid: int) -> Callable[[int, Any], None]:
    def pass_on(number: int, _: Any) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    return pass_on
