"""A rank that runs a user's command for `pitstop exec`, with the variables that it expects."""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import threading
from typing import Any

import psutil
import torch.distributed as dist

from launch.supervisor.rendezvous import address
from trainer.config.schema.placement import PlacementConfig
from trainer.distributed import world
from trainer.health import failures
from trainer.health.failures import Failure, ReportedFailure
from trainer.run import environment
from trainer.run.directory import RunDir
from trainer.training.supervision import Supervision
from trainer.utils.clock import AwakeClock
from trainer.utils.errors import InputError

# A command that has been stopped (SIGSTOP) for this many seconds counts as hung.
_FROZEN_SECONDS = 5.0
# A shell script that kills the command's process group once the rank has gone, even by SIGKILL.
_GUARD = "trap '' TERM USR1 INT HUP; read -r _; kill -s KILL 0"


def run(config: PlacementConfig, command: list[str], supervision: Supervision) -> bool:
    """Runs the command as this rank's child. Returns False if a signal has ended it."""
    rank = int(os.environ["RANK"])
    store = dist.PrefixStore("pitstop_exec", world.store())
    variables = _variables(config, store, supervision)
    if supervision.stop.raised:
        return False
    guard = subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0)
    try:
        child = subprocess.Popen(command, env=variables, process_group=guard.pid)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None

    halting = threading.Lock()

    def end() -> None:
        """Kills the command. Only one thread gets the lock, so the kill is never a failure."""
        halting.acquire()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(guard.pid, signal.SIGKILL)
        child.wait()  # The next round needs its GPU.

    supervision.rescue = end
    workers = _all_gather(
        store, "worker", {"rank": rank, "pid": child.pid, "host": socket.gethostname()}
    )
    if rank == 0:
        _record(config, workers, supervision)
        store.set("recorded", "")
    store.wait(["recorded"])  # Or a command that fails at once would leave no trace.
    oom_kills = failures.oom_kills()
    grace = max(config.k8s.save_seconds, config.slurm.save_seconds or 0)
    code = _wait_for_command(child, guard.pid, grace, supervision)
    end()
    supervision.rescue = lambda: None
    # A script that saves on a signal often exits 0, and is not done.
    if supervision.stop.raised or code == 0:
        return not supervision.stop.raised
    if code is None:
        raise ReportedFailure(Failure(rank, "hang", "hang: frozen"))
    if code == InputError.exit_code:
        raise InputError(f"rank {rank} exited with code 2, which means bad usage or input")
    raise ReportedFailure(failures.from_exit(rank, 0, code, failures.oom_kills() > oom_kills))


def _variables(
    config: PlacementConfig, store: dist.Store, supervision: Supervision
) -> dict[str, str]:
    """Returns the command's environment. This rank already has most of torchrun's variables."""
    host = address.of_node(config.launch)
    with address.listen(host) as free:
        bracketed = f"[{host}]" if ":" in host else host
        endpoints = _all_gather(store, "port", f"{bracketed}:{free.getsockname()[1]}")
    task = {"type": "worker", "index": int(os.environ["RANK"])}
    threads = {"OMP_NUM_THREADS": "1"} if int(os.environ["LOCAL_WORLD_SIZE"]) > 1 else {}
    overrides = {
        "TF_CONFIG": json.dumps({"cluster": {"worker": endpoints}, "task": task}),
        "TORCHELASTIC_RESTART_COUNT": str(supervision.failures),
        "TORCHELASTIC_MAX_RESTARTS": str(config.launch.max_restarts),
        "PITSTOP_RUN_DIR": str(RunDir(config.run.dir or "").path.absolute()),
    }
    return {"PYTHONUNBUFFERED": "1"} | threads | dict(os.environ) | overrides


def _all_gather(store: dist.Store, topic: str, value: Any) -> list[Any]:
    """All-gathers a JSON value from every rank through the store."""
    store.set(f"{topic}/{os.environ['RANK']}", json.dumps(value))
    keys = [f"{topic}/{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))]
    return [json.loads(text) for text in store.multi_get(keys)]


def _record(
    config: PlacementConfig, workers: list[dict[str, Any]], supervision: Supervision
) -> None:
    """Records the attempt and its workers in the run directory."""
    run_dir = RunDir(config.run.dir or "")
    hosts = sorted({worker["host"] for worker in workers})
    supervision.fence.check()
    hardware = {"world_size": len(workers), "hosts": hosts}
    run_dir.begin_attempt(config, environment.describe(hardware), supervision.fence.holder.token)
    for worker in workers:
        run_dir.event("worker_start", **worker)


def _wait_for_command(
    child: subprocess.Popen, group: int, grace: float, supervision: Supervision
) -> int | None:
    """Waits for the command, and returns its exit code, or None if it has to be killed."""
    clock = AwakeClock()
    process = psutil.Process(child.pid)
    awake_at = clock()
    deadline = math.inf
    while clock() - awake_at < _FROZEN_SECONDS and clock() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.wait(0.1)
        supervision.heartbeat.beat("start")  # Nothing tells a long step from a hang.
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_STOPPED:
                awake_at = clock()
        if supervision.stop.raised and deadline == math.inf:
            deadline = clock() + grace
            os.killpg(group, signal.SIGTERM)
    return None
