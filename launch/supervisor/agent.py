"""Runs a function once on every rank of this node, under torch's elastic agent."""

import logging
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import parent_process
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from trainer.errors import FatalError
from trainer.world import leave

_LOOPBACK = "127.0.0.1"
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


@dataclass(frozen=True)
class Failure:
    rank: int
    reason: str
    traceback: str = ""
    time: float = 0.0
    # Set if a restart would not help.
    fatal: FatalError | None = None


def run_ranks(ranks: int, function: Callable[..., Any], *arguments: Any) -> list[Any] | Failure:
    """Each rank's return value, or the failure that set off the others."""
    # The agent would repeat each failure with a traceback of its own.
    for name in ("torch.distributed.elastic", "torch.multiprocessing.spawn"):
        _silence(name)
    handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    with tempfile.TemporaryDirectory(prefix="pitstop-") as scratch:
        spec = WorkerSpec(
            role="trainer",
            local_world_size=ranks,
            rdzv_handler=_OneNode(),
            entrypoint=_rank,
            args=(Path(scratch), function, arguments),
            max_restarts=0,
            monitor_interval=0.05,
        )
        try:
            result = LocalElasticAgent(spec, DefaultLogsSpecs(scratch), "forkserver").run()
        except SignalException as stopped:
            sys.exit(128 + stopped.sigval)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if not result.is_failed():
            return [value for _, value in sorted(result.return_values.items())]
        told = [pickle.loads(file.read_bytes()) for file in Path(scratch).glob("*.failure")]
        silent = [
            Failure(rank, _describe_exit(process.exitcode))
            for rank, process in result.failures.items()
            if rank not in {failure.rank for failure in told}
        ]
        # A rank that died without a word has time 0: the others' errors came from its loss.
        return min(told + silent, key=lambda failure: (failure.fatal is None, failure.time))


def _rank(scratch: Path, function: Callable[..., Any], arguments: tuple) -> Any:
    # Ctrl-C reaches the whole process group, and the supervisor decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    os.environ.pop("PYTHONSAFEPATH", None)  # It was meant for the fork server alone.
    rank = int(os.environ["RANK"])
    try:
        value = function(*arguments)
    except Exception as error:
        fatal = error if isinstance(error, FatalError) else None
        reason = traceback.format_exception_only(error)[0].partition("\n")[0]
        failure = Failure(rank, reason, traceback.format_exc(), time.time(), fatal)
        (scratch / f"{rank}.tmp").write_bytes(pickle.dumps(failure))
        (scratch / f"{rank}.tmp").rename(scratch / f"{rank}.failure")
        sys.exit(1)
    leave()
    return value


def _end_with_supervisor() -> None:
    supervisor = parent_process()
    assert supervisor is not None
    supervisor.join()
    os._exit(1)


def _describe_exit(code: int) -> str:
    return f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"


def _silence(prefix: str) -> None:
    for name in (prefix, *logging.root.manager.loggerDict):
        if name.startswith(prefix):
            logging.getLogger(name).setLevel(logging.CRITICAL)


class _OneNode(RendezvousHandler):
    """A new store for each attempt, on loopback. torch's own handlers listen on every address."""

    def next_rendezvous(self) -> RendezvousInfo:
        listener = socket.create_server((_LOOPBACK, 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            _LOOPBACK,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        return RendezvousInfo(self._store, 0, 1, RendezvousStoreInfo(_LOOPBACK, port))

    @property
    def use_agent_store(self) -> bool:
        return True

    def get_backend(self) -> str:
        return "pitstop"

    def get_run_id(self) -> str:
        return "pitstop"

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True
