"""Starts a user's command: warm, from the zygote, if it is a Python script, and otherwise cold."""

import contextlib
import multiprocessing
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import sendfds
from typing import Any

from launch.supervisor.fork_server import InheritedFd
from launch.workloads.script import Script
from trainer.run.user_code import Sources
from trainer.utils.errors import InputError

# It binds no name, as the script gets this `__main__`. The working folder may have a `launch`.
_ZYGOTE = (
    "__import__('sys').path[:1] == [''] and __import__('sys').path.pop(0);"
    "__import__('launch.workloads.zygote', fromlist='_').main({})"
)


@dataclass(frozen=True)
class Zygote:
    """The way to a node's zygote, and the user's files as the launch has found them."""

    descriptor: int
    sources: Sources

    def ask(self, *request: Any) -> Connection:
        """Sends a request, and returns the pipe for its answers. It raises if the zygote died."""
        ours, theirs = multiprocessing.Pipe()
        with theirs, socket.fromfd(self.descriptor, socket.AF_UNIX, socket.SOCK_SEQPACKET) as way:
            sendfds(way, [theirs.fileno()])
        ours.send(request)
        return ours


@contextlib.contextmanager
def zygote_of(script: Script, sources: Sources, environment: dict[str, str]) -> Iterator[Zygote]:
    """Keeps a zygote for the length of the block. It imports while the nodes meet."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    # The script's name is only there for `ps`.
    command = [
        sys.executable,
        *script.options,
        "-c",
        _ZYGOTE.format(theirs.fileno()),
        script.target,
    ]
    with theirs:
        process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()])
    with ours, process:
        try:
            zygote = Zygote(InheritedFd(ours.fileno()), sources)
            with contextlib.suppress(OSError):
                zygote.ask(script, sources).close()
            yield zygote
        finally:
            process.kill()


class Child:
    """A command that runs. Its `pipe` brings the files that it imports, and then its exit code."""

    def __init__(
        self, command: list[str], environment: dict[str, str], group: int, zygote: Zygote | None
    ) -> None:
        self.code: int | None = None
        if zygote:
            with contextlib.suppress(OSError, EOFError):
                self.pipe = zygote.ask("run", group, environment, zygote.sources)
                kind, self.pid = self.pipe.recv()
                if kind == "pid":
                    return
        try:
            process = subprocess.Popen(command, env=environment, process_group=group)
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
        self.pid = process.pid
        self.pipe, sender = multiprocessing.Pipe()
        threading.Thread(target=lambda: sender.send(("exit", process.wait())), daemon=True).start()

    def receive(self) -> Any:
        """Takes the next message, and returns the file if it brings one."""
        try:
            kind, value = self.pipe.recv()
        except (EOFError, OSError):
            kind, value = "exit", -signal.SIGKILL
        if kind == "refusal":
            raise InputError(value)
        if kind == "exit":
            self.code = value
        return value if kind == "source" else None
