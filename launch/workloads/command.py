"""A rank that runs a user's command for `pitstop exec`, with the variables that it expects."""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

import psutil
import torch.distributed as dist

from launch.supervisor.rendezvous import address
from launch.workloads.child import Child, Zygote
from launch.workloads.relay import Relay
from launch.workloads.training import command_environment
from trainer.checkpoint.owner import refuse_a_copy
from trainer.checkpoint.store import CheckpointStore
from trainer.config.schema import CommandConfig
from trainer.config.schema.placement import PlacementConfig
from trainer.distributed import world
from trainer.health import failures
from trainer.health.failures import Failure, ReportedFailure
from trainer.run import environment
from trainer.run.directory import Attempt, RunDir
from trainer.scripts import link
from trainer.training.supervision import Supervision, as_an_outage
from trainer.utils.channel import SECRET_VARIABLE
from trainer.utils.clock import AwakeClock
from trainer.utils.errors import InputError, using_storage

# A command that has been stopped (SIGSTOP) for this many seconds counts as hung.
_FROZEN_SECONDS = 5.0
# How long a script has to exit once it has saved after a signal, and the kernel to end it.
_EXIT_SECONDS = 30.0
# How long a halt waits for the exit code of a command that was dying already.
_LATE_CODE_SECONDS = 5.0
# A shell script that kills the command's process group once the rank has gone, even by SIGKILL.
_GUARD = "trap '' TERM USR1 INT HUP; read -r _; kill -s KILL 0"


def run(
    config: CommandConfig, command: list[str], zygote: Zygote | None, supervision: Supervision
) -> bool:
    """Runs the command as this rank's child. Returns False if a signal has ended it."""
    store = dist.PrefixStore("pitstop_exec", world.store())
    relay = Relay(supervision, zygote)
    variables = _variables(config, store, supervision) | {link.VARIABLE: relay.name}
    # Only a script that attaches reports steps, and its snapshot may have to be saved first.
    if supervision.stop.raised and not supervision.proven:
        return False
    guard = subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0)
    child = Child(command, variables, guard.pid, zygote)
    watch = _Watch(config, child, guard.pid, relay, supervision)
    supervision.rescue = watch.halt
    rank = int(os.environ["RANK"])
    worker = {"rank": rank, "pid": child.pid, "host": socket.gethostname()}
    workers = _all_gather(store, "worker", worker)
    if rank == 0:
        store.set("attempt", json.dumps(_record(config, workers, supervision)))
    # Only now, or a command that fails at once would leave no trace.
    attempt = Attempt(*json.loads(store.get("attempt")))
    watch.follow(attempt)
    watch.is_over.set()
    if watch.is_halted:  # The kill is no failure, and the thread that has done it exits.
        threading.Event().wait()
    supervision.tell("reading", vars(supervision.heartbeat.read()))
    # The halt that follows a failure kills the command. Killed before the failure has been
    # reported, it would make its peers fail first, and they would get the blame.
    if failure := watch.failure():
        raise ReportedFailure(failure)
    watch.kill()
    # A script that saves by itself on a signal often exits 0, and is not done.
    was_stopped = supervision.stop.raised and (child.code != 0 or not relay.is_attached)
    return not (relay.is_interrupted or was_stopped)


def _variables(
    config: PlacementConfig, store: dist.Store, supervision: Supervision
) -> dict[str, str]:
    """Returns the command's environment. This rank already has most of torchrun's variables."""
    host = address.of_node(config.launch)
    with address.listen(host) as free:
        bracketed = f"[{host}]" if ":" in host else host
        endpoints = _all_gather(store, "port", f"{bracketed}:{free.getsockname()[1]}")
    task = {"type": "worker", "index": int(os.environ["RANK"])}
    overrides = {
        "TF_CONFIG": json.dumps({"cluster": {"worker": endpoints}, "task": task}),
        "TORCHELASTIC_RESTART_COUNT": str(supervision.failures),
        "TORCHELASTIC_MAX_RESTARTS": str(config.launch.max_restarts),
        "PITSTOP_RUN_DIR": str(RunDir(config.run.dir or "").path.absolute()),
    }
    return command_environment(int(os.environ["LOCAL_WORLD_SIZE"])) | overrides


def _all_gather(store: dist.Store, topic: str, value: Any) -> list[Any]:
    """All-gathers a JSON value from every rank through the store."""
    store.set(f"{topic}/{os.environ['RANK']}", json.dumps(value))
    keys = [f"{topic}/{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))]
    return [json.loads(text) for text in store.multi_get(keys)]


def _record(
    config: CommandConfig, workers: list[dict[str, Any]], supervision: Supervision
) -> Attempt:
    """Records the attempt and its workers in the run directory."""
    run_dir = RunDir(config.run.dir or "")
    hardware = {"world_size": len(workers), "hosts": sorted({one["host"] for one in workers})}
    token = supervision.fence.holder.token
    inherited = None
    with as_an_outage(supervision), using_storage(run_dir.path):
        supervision.fence.check()
        if config.checkpoint.dir:
            store = CheckpointStore(run_dir.checkpoints(config.checkpoint.dir))
            refuse_a_copy(run_dir, token, store.url)
            inherited = store.inheritance(run_dir)
        # A restart need not spend its time on writing YAML.
        new = None if supervision.has_trained and run_dir.has_config() else config
        attempt = run_dir.begin_attempt(new, environment.describe(hardware), token, inherited)
        for worker in workers:
            run_dir.event("worker_start", **worker)
    return attempt


@dataclass
class _Watch:
    """Looks after the command until it ends, or has to be killed."""

    config: CommandConfig
    child: Child
    group: int
    relay: Relay
    supervision: Supervision

    def __post_init__(self) -> None:
        self._was_in_loop = False
        self.is_halted = False
        self.is_over = threading.Event()
        self._clock = AwakeClock()
        self._deadline = math.inf
        self._is_terminated = False
        self._oom_kills = failures.oom_kills()

    def follow(self, attempt: Attempt) -> None:
        """Returns when the command has exited or failed, is frozen, or has had its time to stop."""
        child, relay, clock = self.child, self.relay, self._clock
        awake_at = clock()
        while clock() - awake_at < _FROZEN_SECONDS and clock() < self._deadline:
            ready = wait([relay.listener, child.pipe, *filter(None, [relay.pipe])], 0.1)
            if relay.pipe in ready:  # First, as its last words come before its exit.
                self._was_in_loop = relay.is_watched
                relay.receive()
            elif child.pipe in ready and (source := child.receive()):
                self.supervision.tell("source", source)
            if child.code is not None or relay.failure:
                return
            if relay.listener in ready:
                relay.accept(self.config, attempt, os.environ[SECRET_VARIABLE])
            self.supervision.heartbeat.beat("start")  # Without `attach`, a long step is no hang.
            relay.pass_orders_on()
            self._follow_stop()
            if self._status() != psutil.STATUS_STOPPED:
                awake_at = clock()

    def _follow_stop(self) -> None:
        """A script in its loop stops by itself, however long the save takes."""
        relay = self.relay
        seconds = max(self.config.k8s.save_seconds, self.config.slurm.save_seconds or 0)
        if relay.is_interrupted:
            self._deadline = min(self._deadline, self._clock() + _EXIT_SECONDS)
        elif relay.is_watched:
            self._deadline = math.inf
        elif self.supervision.stop.raised:
            self._deadline = min(self._deadline, self._clock() + seconds)
            if not (self._is_terminated or relay.is_attached or self.supervision.proven):
                self._is_terminated = True
                os.killpg(self.group, signal.SIGTERM)

    def _status(self) -> str:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.child.pid).status()
        return psutil.STATUS_DEAD

    def _has_ended(self) -> bool:
        return self.child.code is not None or self._status() == psutil.STATUS_DEAD

    def _is_dying(self) -> bool:
        """The kernel frees a process's memory before it closes the sockets that its peers watch."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return not psutil.Process(self.child.pid).memory_info().vms
        return True

    def failure(self) -> Failure | None:
        """How the command has failed, once `follow` has returned. None if it has not."""
        relay, code = self.relay, self.child.code
        was_stopped = self.supervision.stop.raised and not self._was_in_loop
        if relay.failure or code == 0 or relay.is_interrupted or was_stopped:
            return relay.failure
        rank, step = int(os.environ["RANK"]), self.supervision.heartbeat.step
        if code is None:
            return Failure(rank, "hang", "hang: frozen", step)
        if code == InputError.exit_code:
            reason = f"rank {rank} exited with code 2, which means bad usage or input"
            return failures.from_exception(rank, step, InputError(reason))
        return failures.from_exit(rank, step, code, failures.oom_kills() > self._oom_kills)

    def halt(self) -> None:
        """Ends the command as the rank exits. Any thread may call it."""
        self.is_halted = True
        # A peer may have noticed a crash sooner than we have, and would get the blame for it.
        is_ordered = threading.current_thread() is not threading.main_thread()
        has_ended = is_ordered and self._is_dying() and self.is_over.wait(_LATE_CODE_SECONDS)
        # An exit with a code may well be the answer to a peer's failure.
        has_crashed = has_ended and (self.relay.failure or (self.child.code or 0) < 0)
        if has_crashed and (failure := self.failure()):
            self.supervision.tell("failed", failure)
        if (path := self.supervision.flight_record) and self._status() != psutil.STATUS_STOPPED:
            self.relay.fetch_flight_record(path, self._has_ended)
        self.kill()

    def kill(self) -> None:
        """Kills the command with all that it has started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.group, signal.SIGKILL)
        deadline = time.monotonic() + _EXIT_SECONDS
        while not self._has_ended() and time.monotonic() < deadline:  # The next needs its GPU.
            time.sleep(0.002)
