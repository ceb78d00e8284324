"""One node's supervisor: it runs the rounds that the coordinator gives it, until the run ends."""

import contextlib
import functools
import os
import secrets
import socket
import sys
import tempfile
from dataclasses import asdict
from typing import Any

from launch.supervisor import address, fit, rank, warm
from launch.supervisor.agent import Seat
from launch.supervisor.link import Link
from launch.supervisor.messages import Plan, Report
from launch.supervisor.rank import Inherited, Job
from launch.supervisor.ranks import Ranks, run_round
from trainer.clock import AwakeClock
from trainer.config import Config
from trainer.errors import EXIT_INTERRUPTED, FatalError, InputError
from trainer.recovery.signals import StopFlag
from trainer.run.directory import RunDir
from trainer.run.lease import Fence, Holder


def supervise(config: Config, stop: StopFlag) -> int:
    """The exit code, unless it raises."""
    with contextlib.ExitStack() as stack:
        return _Node(config, stop, stack).run()


class _Node:
    def __init__(self, config: Config, stop: StopFlag, stack: contextlib.ExitStack) -> None:
        assert config.run.dir
        self.config, self.launch, self.stop = config, config.launch, stop
        self.run_dir, self.terms = RunDir(config.run.dir), fit.terms(config)
        self.run_dir.check_usable()
        alone, host = self.launch.alone, socket.gethostname()
        self.address = address.LOOPBACK if alone else address.advertised(self.launch.address)
        # None of these files has a name, so the kernel frees them however the supervisor ends.
        self.slots = [_memory_file(stack) for _ in range(2 * self.terms.ranks_per_node + 1)]
        self.scratch = Inherited(stack.enter_context(tempfile.TemporaryFile()).fileno())  # noqa: SIM115
        self.listener = address.listen(self.address)
        stack.callback(lambda: self.listener.close())
        name = f"{host} {self.address}" if self.launch.address else host
        self.me = secrets.token_hex(8)
        report = Report(self.me, host, name, self.address, self.terms.digest, self._port)
        self.link = stack.enter_context(contextlib.closing(Link(self.terms, self.run_dir, report)))
        self._said: list[Any] = []

    @property
    def _port(self) -> int:
        return self.listener.getsockname()[1]

    def run(self) -> int:
        clock = AwakeClock()
        busy_at = clock()
        while (plan := self._plan(0.1)).action != "exit":
            if plan.seats(self.me) and plan.round != self.link.report.round:
                self._take_part(plan)
            elif self.stop.raised and not plan.seats(self.me):
                return EXIT_INTERRUPTED
            if plan.round:
                busy_at = clock()
            elif not self.launch.alone and self.run_dir.finished(self.config.train.last_step):
                if not self.link.report.round:
                    _tell(f"{self.run_dir.path} has finished; nothing to train")
                return 0
            elif clock() - busy_at > self.launch.join_timeout:
                why = plan.message or "the other nodes cannot be reached"
                raise FatalError(f"{why}, after launch.join_timeout={self.launch.join_timeout:g} s")
            elif plan.message and clock() - busy_at > 1:
                self._say_once(plan.message, f"waiting: {plan.message}")
        if plan.exit_code:
            sys.stderr.write(plan.traceback)
            raise (InputError if plan.exit_code == 2 else FatalError)(plan.message)
        return 0

    def _plan(self, wait: float = 0) -> Plan:
        if self.stop.raised and not self.link.report.leaving:
            self.link.update(leaving=True)
            _tell("saving at the next step boundary; Ctrl-C again stops without saving")
        plan = self.link.plan(wait)
        for key, line in plan.news:
            self._say_once(key, line)
        return plan

    def _say_once(self, key: str, line: str) -> None:
        if key not in self._said:
            self._said = [*self._said[-9:], key]
            _tell(line)

    def _take_part(self, plan: Plan) -> None:
        fresh: dict[str, Any] = {"round": plan.round, "readings": [], "failures": []}
        if plan.action == "halt":
            self.link.update(state="ready", **fresh)
            return
        self.link.update(state="running", **fresh)
        warm.start(*warm.needs(self.config))  # In case the fork server has been killed.
        node = plan.members.index(self.me)
        where = (plan.address, plan.port, None if node else self.listener)
        seat = Seat(self.terms.ranks_per_node, node, len(plan.members), *where)
        ranks = run_round(seat, self._job(plan), functools.partial(self._watch, plan.round))
        self.listener.close()
        self.listener = address.listen(self.address)
        ended = "done" if all(ranks.values) else "interrupted"
        self.link.update(
            state=ended if ranks.done else "ready",
            port=self._port,
            step=ranks.step,
            readings=[],
            failures=[asdict(failure) for failure in ranks.failures],
        )

    def _job(self, plan: Plan) -> Job:
        supervision = {
            "fence": Fence(self.run_dir.path, Holder(**plan.holder)),
            "slots": self.slots if self.launch.snapshot_gib != 0 else [],
            "scratch": self.scratch,
            "failures": plan.failures,
            "seconds": plan.seconds,
        }
        # So that NCCL keeps a flight record, and gloo uses the address that peers can reach.
        defaults = {"TORCH_FR_BUFFER_SIZE": "2000"}
        if interface := address.interface_of(self.address):
            defaults["GLOO_SOCKET_IFNAME"] = interface
            if self.launch.alone or self.launch.address:
                defaults["NCCL_SOCKET_IFNAME"] = f"={interface}"
        timeout = self.launch.fixed_hang_timeout
        environment = defaults | dict(os.environ)
        return Job(rank.train, (self.config,), supervision, timeout, plan.patience, environment)

    def _watch(self, round: str, ranks: Ranks) -> None:
        told = False
        while not ranks.done and not ranks.failures:
            plan = self._plan()
            if plan.round != round or plan.action == "halt":
                ranks.end(self.run_dir.stacks if plan.hung else None)
                return
            if (self.stop.raised or plan.action == "pause") and not told:
                ranks.tell("stop")
                told = True
            ranks.poll(0.2)
            self.link.update(urgent=False, step=ranks.step, readings=ranks.readings())
        self.link.update(readings=[], failures=[asdict(failure) for failure in ranks.failures])


def _memory_file(stack: contextlib.ExitStack) -> Inherited:
    if sys.platform != "linux":
        return Inherited(stack.enter_context(tempfile.TemporaryFile()).fileno())
    descriptor = os.memfd_create("pitstop-snapshot")
    stack.callback(os.close, descriptor)
    return Inherited(descriptor)


def _tell(line: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may have gone.
        print(f"pitstop: {line}", file=sys.stderr, flush=True)
