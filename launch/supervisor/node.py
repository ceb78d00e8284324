"""One node's supervisor: it runs the rounds that the coordinator gives it, until the run ends."""

import contextlib
import functools
import os
import secrets
import socket
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from launch.schedulers import allocation
from launch.supervisor import fork_server, network
from launch.supervisor.assignment import NodeAssignment
from launch.supervisor.fork_server import InheritedFd
from launch.supervisor.memory_server import MemoryServer
from launch.supervisor.ranks import Job, Ranks, run_round
from launch.supervisor.rendezvous import address
from launch.supervisor.rendezvous.messages import JobSpec, Plan, Report
from launch.supervisor.rendezvous.participant import Participant
from launch.supervisor.rendezvous.standing import Standing
from trainer.checkpoint.snapshots.memory import NodeMemory, replica_slot
from trainer.config.schema import Config
from trainer.config.schema.placement import PlacementConfig
from trainer.run import user_code
from trainer.run.directory import RunDir
from trainer.run.lease import Fence, Holder, looks_alive
from trainer.run.secret import run_secret
from trainer.utils.channel import SECRET_VARIABLE, allow_many_sockets
from trainer.utils.clock import AwakeClock
from trainer.utils.errors import EXIT_INTERRUPTED, FatalError, InputError, lost_steps
from trainer.utils.output import print_notice, printable
from trainer.utils.signals import StopFlag

# How many node timeouts to wait for missing nodes in an allocation that cannot grow.
# By then, a coordinator that is cut off has given the lease up to the others.
_STRANDED_TIMEOUTS = 4


@dataclass(frozen=True)
class Workload:
    """What each rank runs: `function(*arguments, supervision)`.

    The function returns True if it ran to its end, and False if it was interrupted.
    """

    config: PlacementConfig
    spec: JobSpec
    function: Callable[..., bool]
    arguments: tuple
    preload: list[str]
    launched_at: float = field(default_factory=time.time)
    # The user's Python files as the launch found them, if the ranks are to keep to those.
    sources: user_code.Sources | None = None
    # Takes the same arguments, and fills a spare's caches while it waits.
    warm_up: Callable[..., None] | None = None


def supervise(work: Workload, stop: StopFlag) -> int:
    """Supervises this node until the run ends, and returns the exit code or raises."""
    node = None
    code = 1
    try:
        with contextlib.ExitStack() as stack:
            node = _Node(work, stop, stack)
            code = node.run()
            return code
    except FatalError as error:
        code = error.exit_code
        raise
    finally:
        if node:
            node.release_allocation(code)


class _Node:
    """The state of one node's supervisor, which lasts across rounds."""

    def __init__(self, work: Workload, stop: StopFlag, stack: contextlib.ExitStack) -> None:
        assert work.config.run.dir
        self.work = work
        self._began = time.monotonic() - (time.time() - work.launched_at)
        self.spec = work.spec
        self.launch = work.config.launch
        self.stop = stop
        self.run_dir = RunDir(work.config.run.dir)
        self.allocation = allocation.current()
        self.run_dir.check_usable()
        standing = Standing(self.run_dir)
        allow_many_sockets()
        self.address = address.of_node(self.launch)
        host = socket.gethostname()
        self.variables = network.variables(self.launch, self.address)
        alone = self.launch.single_node
        if not alone:  # Or the others would stop training for a node that is still importing.
            fork_server.fork(None).join()
        self.secret = run_secret(None if alone else self.run_dir)
        self.memory = stack.enter_context(
            contextlib.closing(MemoryServer(self.spec.ranks_per_node))
        )
        timeout = self.launch.node_timeout
        others = address.others(self.launch, self.address)
        memory_port = 0 if alone else self.memory.serve(self.address, self.secret, timeout, others)
        self.scratch = InheritedFd(stack.enter_context(tempfile.TemporaryFile()).fileno())  # noqa: SIM115
        self.listener = address.listen(self.address)
        stack.callback(lambda: self.listener.close())
        # A new pod has the host name of the one that it replaces.
        name = (
            f"{host} {self.address}"
            if self.launch.address or self.allocation.replaces_nodes
            else host
        )
        self.node_id = secrets.token_hex(8)
        report = Report(
            self.node_id,
            host,
            name,
            self.address,
            self.spec.digest,
            self._port,
            work.launched_at,
            memory_port,
        )
        self.participant = stack.enter_context(
            contextlib.closing(Participant(self.spec, standing, report, self.secret))
        )
        self._printed: deque[str] = deque(maxlen=10)
        # How many nodes there were in the latest round.
        self._node_count = 0
        self._unsaved: tuple[str, str] | None = None
        # What this node's ranks have shown: their `RankStatus.durations`, and how many had a GPU.
        self._durations: dict[str, float] = {}
        self._gpus = 0
        self._warming: BaseProcess | None = None
        stack.callback(self._end_warm_up)

    @property
    def _port(self) -> int:
        return self.listener.getsockname()[1]

    def release_allocation(self, code: int) -> None:
        """Settles how the Slurm job ends. Only a node that leaves after the run has ended does."""
        launch = self.launch
        if not self.allocation.fixed_size or looks_alive(self.run_dir.path):
            return
        self.allocation.record_exit(code)
        if not launch.single_node:
            short_handed = 0 < self._node_count < launch.all_nodes
            no_kill = launch.dispensable_nodes > 0
            self.allocation.requeue_or_cancel(code == EXIT_INTERRUPTED, short_handed, no_kill)

    def run(self) -> int:
        """Follows the coordinator's plans until the run ends, and returns the exit code."""
        clock = AwakeClock()
        # When the node last had the others that it needs, and last had a run directory that works.
        complete_at = working_at = clock()
        while (plan := self._poll_plan(0.1)).action != "exit":
            if plan.has_member(self.node_id) and plan.round != self.participant.report.round:
                self._join_round(plan)
            elif self.stop.raised and not (
                plan.has_member(self.node_id) or self.node_id in plan.staying
            ):
                return self._leave(plan)
            elif plan.round:
                self._warm_up()
            if plan.round or plan.outage or (plan.nodes and not plan.message):
                complete_at = clock()
            if not plan.outage:
                working_at = clock()
            if not plan.round and self._gives_up(plan, clock() - complete_at, clock() - working_at):
                return EXIT_INTERRUPTED
            if not (plan.round or self.launch.single_node) and self._had_finished():
                print_notice(f"{self.run_dir.path} has finished; nothing to train")
                return 0
        if plan.message and not plan.exit_code:
            print_notice(plan.message)
        if plan.exit_code == EXIT_INTERRUPTED:
            print_notice(f"{plan.message}; starting again")
            return EXIT_INTERRUPTED
        if plan.exit_code:
            sys.stderr.write(printable(plan.traceback))
            raise (InputError if plan.exit_code == 2 else FatalError)(plan.message)
        return 0

    def _gives_up(self, plan: Plan, idle: float, outage: float) -> bool:
        """Whether to be requeued, after `idle` seconds with too few nodes. Other limits raise."""
        limit = self.spec.retry_seconds
        if outage > max(limit, self.launch.join_timeout):
            self._fail(plan.message, f"giving up after checkpoint.retry_seconds={limit:g}")
        if self._stranded(plan, idle):
            print_notice(f"{plan.message}, and no more can come; starting again")
            return True
        if idle > self.launch.join_timeout:
            why = plan.message or "the other nodes cannot be reached"
            self._fail(f"{why}, after launch.join_timeout={self.launch.join_timeout:g} s")
        if plan.message and max(idle, outage) > 1:
            self._print_once(plan.message, f"waiting: {plan.message}")
        return False

    def _fail(self, *reasons: str) -> NoReturn:
        """Ends this node, and says which steps only its memory holds."""
        lost = ""
        with contextlib.suppress(OSError):
            lost = lost_steps(self.participant.report.reached, self.run_dir.last_saved())
        raise FatalError("; ".join(filter(None, [*reasons, lost])))

    def _leave(self, plan: Plan) -> int:
        """The exit code after a signal. It says "saved" only if no save has failed."""
        if plan.round:  # The others go on.
            return EXIT_INTERRUPTED
        if plan.outage:
            self._fail(plan.message)
        unsaved, lost = self._unsaved or (plan.unsaved, plan.lost)
        if lost and not self.launch.single_node:
            lost += ", unless other nodes go on from memory"
        if unsaved:
            raise FatalError("; ".join(filter(None, [unsaved, lost])))
        if lost:
            print_notice(f"the signal came before the ranks could save; {lost}")
        return EXIT_INTERRUPTED

    def _warm_up(self) -> None:
        """Has a spare fill its caches, once."""
        work = self.work
        if work.warm_up and not self._warming and not self.participant.report.round:
            fork_server.start(*work.preload)
            self._warming = fork_server.fork(work.warm_up, *work.arguments)

    def _end_warm_up(self) -> None:
        if self._warming:
            self._warming.kill()
            self._warming.join()

    def _had_finished(self) -> bool:
        """Whether the run had reached its last step before this node came."""
        config = self.work.config
        last = {}
        with contextlib.suppress(OSError):
            last = self.run_dir.events.last()
        if last.get("event") != "finish" or not isinstance(config, Config):
            return False
        train = config.train
        # Only the ranks know at which step `train.epochs` ends, and it may have been raised.
        return not (train.epochs and not train.stop_at) and last["step"] >= train.last_step

    def _stranded(self, plan: Plan, idle: float) -> bool:
        """Whether too few nodes are left of an allocation that cannot grow."""
        patience = min(_STRANDED_TIMEOUTS * self.launch.node_timeout, self.launch.join_timeout)
        if (
            self.allocation.fixed_size
            and self._node_count
            and plan.nodes
            and plan.message
            and idle > patience
        ):
            self._node_count = len(plan.nodes)
            return True
        return False

    def _poll_plan(self, wait: float = 0) -> Plan:
        """Returns the latest plan, after passing on a stop signal and printing any news."""
        if self.stop.raised and not self.participant.report.leaving:
            self.participant.update(leaving=True)
            print_notice("saving at the next step boundary; Ctrl-C again stops without saving")
        plan = self.participant.plan(wait)
        self.memory.admit(plan.round)
        if plan.round:
            self._node_count = len(plan.nodes)
        for key, line in plan.news:
            self._print_once(key, line)
        return plan

    def _print_once(self, key: str, line: str) -> None:
        if key not in self._printed:
            self._printed.append(key)
            print_notice(line)

    def _join_round(self, plan: Plan) -> None:
        """Runs this node's ranks for the plan's round, and reports how they ended."""
        fresh: dict[str, Any] = {"round": plan.round, "readings": [], "failures": []}
        if plan.action == "halt":
            self.participant.update(state="ready", **fresh)
            return
        self.participant.update(state="running", **fresh)
        self._end_warm_up()  # The ranks finish what it has begun.
        fork_server.start(*self.work.preload)  # In case the fork server has been killed.
        node = plan.members.index(self.node_id)
        if plan.nodes[0] == self.node_id and self.allocation.job:
            with contextlib.suppress(OSError):
                self.run_dir.record_job(self.allocation.job)
                if self.allocation.fixed_size and self.work.sources:
                    user_code.store(self.run_dir, self.allocation.job["id"], self.work.sources)
        assignment = NodeAssignment(
            ranks=self.spec.ranks_per_node,
            node=node,
            nodes=len(plan.members),
            address=plan.address,
            port=plan.port,
            listener=self.listener if node == 0 else None,
        )
        ranks = run_round(assignment, self._job(plan), functools.partial(self._watch, plan))
        self.listener.close()
        self.listener = address.listen(self.address)
        for phase, seconds in ranks.durations:
            self._durations[phase] = max(seconds, self._durations.get(phase, 0))
        self._gpus = max(self._gpus, ranks.gpus.count)
        if ranks.step:
            self._unsaved = ranks.unsaved
        if self.work.sources is not None:
            self.work.sources.update(ranks.sources)
        ended = "done" if all(ranks.values) else "interrupted"
        self.participant.update(
            state=ended if ranks.done else "ready",
            port=self._port,
            step=ranks.step,
            reached=ranks.step or self.participant.report.reached,
            has_trained=self.participant.report.has_trained or bool(ranks.step),
            readings=[],
            failures=[asdict(failure) for failure in ranks.failures],
            fault=ranks.gpus.fault,
        )

    def _job(self, plan: Plan) -> Job:
        own_slots = self.memory.descriptors[: replica_slot(self.spec.ranks_per_node) + 1]
        descriptors: list[int] = [InheritedFd(slot) for slot in own_slots]
        if self.launch.snapshot_gib == 0:
            descriptors = []
        supervision = {
            "fence": Fence(self.run_dir.path, Holder(**plan.holder)),
            "memory": NodeMemory(descriptors, plan.servers, plan.round, self.launch.node_timeout),
            "scratch": self.scratch,
            "failures": plan.failures,
            "seconds": plan.seconds,
            "proven": plan.proven,
            "launched_at": plan.launched_at,
            "began": self._began,
            "has_trained": self.participant.report.has_trained,
            "gpus": self._gpus,
            "out_of_memory": plan.out_of_memory,
        }
        # TORCH_FR_BUFFER_SIZE makes NCCL keep a flight record.
        environment = {"TORCH_FR_BUFFER_SIZE": "2000"} | self.variables | dict(os.environ)
        environment[SECRET_VARIABLE] = self.secret
        work = self.work
        timeout = self.launch.fixed_hang_timeout
        return Job(
            work.function,
            work.arguments,
            supervision,
            timeout,
            plan.patience,
            self._durations,
            environment,
            None if self.spec.is_user_command else work.sources,  # Its child pins them.
        )

    def _watch(self, first: Plan, ranks: Ranks) -> None:
        """Reports on the ranks and passes orders to them, until they end or the round does."""
        stop_sent = False
        servers = first.servers
        while not ranks.done and not ranks.failures:
            plan = self._poll_plan()
            if plan.round != first.round or plan.action == "halt":
                ranks.end(self.run_dir.stacks if plan.hung else None)
                return
            if (self.stop.raised or plan.action == "pause") and not stop_sent:
                ranks.send_order("stop")
                stop_sent = True
            if plan.servers != servers:  # A spare has come or gone.
                servers = plan.servers
                ranks.send_order("servers", servers)
            ranks.poll(0.2)
            report = self.participant.report
            self.participant.update(
                urgent=False,
                step=ranks.step,
                readings=ranks.readings(),
                fault=ranks.gpus.fault,
                attached=report.attached or ranks.attached,
                sizes=ranks.sizes or report.sizes,
            )
        self.participant.update(
            readings=[], failures=[asdict(failure) for failure in ranks.failures]
        )
