"""Keeps this node in touch with the coordinator, and makes it the coordinator if there is none."""

import contextlib
import functools
import socket
import threading
from dataclasses import replace
from typing import Any

from launch.schedulers.allocation import node_fault
from launch.supervisor.rendezvous import address
from launch.supervisor.rendezvous.coordinator import Coordinator
from launch.supervisor.rendezvous.messages import JobSpec, Plan, Report
from launch.supervisor.rendezvous.standing import Standing
from launch.supervisor.rendezvous.transport import CoordinatorClient, CoordinatorServer
from trainer.run.lease import CannotClaim, Holder, Lease, LeaseWatcher, Superseded, held_by, moved
from trainer.utils.channel import SECRET_VARIABLE, WrongSecret
from trainer.utils.clock import AwakeClock
from trainer.utils.errors import FatalError, InputError, NodeFault, Unavailable

# Seconds after which a supervisor that has not looked at its plan is stuck, as on a hung mount.
_STUCK_SECONDS = 300.0


class Participant:
    """A node's side of the rendezvous, which sends its reports and receives the plans.

    It has a thread of its own, so that nothing the supervisor waits for silences the node.
    """

    def __init__(self, spec: JobSpec, standing: Standing, report: Report, secret: str) -> None:
        self._secret = secret
        self.spec = spec
        self._standing = standing
        self.run = standing.run
        self.report = report
        self._timeout = spec.launch.node_timeout
        self._clock = AwakeClock(max(2.0, spec.launch.node_timeout / 2))
        self._plan = Plan()
        self._last_received = self._plan
        self._error: Exception | None = None
        self._heard_at = self._clock()
        self._has_trained = False
        self._stopping = False
        self._overtaken_at: float | None = None
        self._looked_at = self._heard_at
        self._report_changed = threading.Event()
        self._plan_changed = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def update(self, urgent: bool = True, **fields: Any) -> None:
        """Changes fields of this node's report. An `urgent` change is sent at once."""
        self.report = replace(self.report, **fields)
        if urgent:
            self._report_changed.set()

    def plan(self, wait: float = 0) -> Plan:
        """Returns the latest plan, after waiting up to `wait` seconds for a change.

        It raises any error that has ended the background thread.
        """
        if self._plan_changed.wait(wait):
            self._plan_changed.clear()
        self._looked_at = self._clock()
        if self._error:
            raise self._error
        return self._plan

    def close(self) -> None:
        """Leaves the rendezvous, and releases the lease if this node holds it."""
        self._closing.set()
        self._report_changed.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            watch = LeaseWatcher(self.run.path, self._timeout)
            while not self._closing.is_set() and self._plan.action != "exit":
                try:
                    if not self._stuck():
                        self._lead_or_follow(watch)
                    outage = ""
                except (OSError, CannotClaim, Unavailable) as error:
                    if not self._has_trained:
                        raise
                    # The snapshots are worth waiting for the run directory to work again.
                    outage = f"no node can coordinate: {error}"
                silent = self._clock() - self._heard_at > self._timeout
                if outage and (silent or not self._plan.round):
                    self._show(Plan(message=outage, outage=True))
                elif self._plan.outage or (silent and self._plan.nodes):
                    self._show(Plan(message="the other nodes cannot be reached"))
                self._closing.wait(min(0.25, self._timeout / 40))
        except Exception as error:
            self._error = error
            self._plan_changed.set()

    def _stuck(self) -> bool:
        """Whether the supervisor has stopped looking at its plan.

        The node then leaves, or the others would wait for it. A slow start of the ranks is left to
        the watchdog.
        """
        starting = self._plan.action in ("run", "pause") and self.report.round == self._plan.round
        return (
            not (starting or self.spec.launch.single_node)
            and self._clock() - self._looked_at > _STUCK_SECONDS
        )

    def _lead_or_follow(self, watch: LeaseWatcher) -> None:
        """Acts as the coordinator or as a follower while that lasts, if it can be either."""
        alone = self.spec.launch.single_node
        alive = watch.alive()
        holder = watch.holder
        if holder and holder.config == self.spec.digest:
            self._standing.leases.add(holder.token)
        if not self._is_current(watch):
            return
        fixed_endpoint = None if alone or self._last_received.nodes else self.spec.launch.endpoint
        if alive and holder and (alone or not holder.endpoint):
            raise held_by(watch)
        if alive is False and (
            not fixed_endpoint or address.local(address.split(fixed_endpoint)[0])
        ):
            self._lead(watch, fixed_endpoint)
            return
        try:
            if fixed_endpoint:
                self._follow(fixed_endpoint, "", watch)
            # Also after a call to that endpoint, whose node may have been lost.
            if not (alone or self._closing.is_set()) and holder and holder.endpoint:
                self._follow(holder.endpoint, holder.token, watch)
        except WrongSecret:
            message = (
                "the run's coordinator has another secret than this node; all nodes need the same "
                f"{SECRET_VARIABLE}, or none, and then the same run.dir"
            )
            if alive:  # Otherwise another run may have the port of a coordinator that has died.
                raise node_fault(self.spec.launch, message) from None
            self._plan = Plan(message=message)

    def _is_current(self, watch: LeaseWatcher) -> bool:
        """Whether this node's launch still has the run. If it never will again, the node ends."""
        standing = self._standing
        if standing.has_finished():
            self._show(Plan("exit", message=f"{self.run.path} has finished or has been stopped"))
            return False
        if self._last_received.proven and not self.run.exists():
            raise moved(self.run.path)
        self._stopping = self._last_received.stopping or standing.is_asked_to_stop()
        if not standing.is_overtaken():
            self._overtaken_at = None
            return True
        if self._stopping:
            self._show(Plan("exit", message=f"{self.run.path} has been stopped"))
            return False
        # The node may only have missed a change of coordinator. Then another one will lead again.
        self._overtaken_at = self._overtaken_at or self._clock()
        if self.spec.launch.single_node or self._clock() - self._overtaken_at > 2 * self._timeout:
            by = watch.holder or "a launch that has ended"
            raise Superseded(f"{self.run.path} was taken over by {by}")
        return False

    def _lead(self, watch: LeaseWatcher, fixed_endpoint: str | None) -> None:
        """Claims the lease and runs the coordinator, unless another node is quicker."""
        listener = None
        endpoint = None
        if not self.spec.launch.single_node:
            host, port = address.split(fixed_endpoint or f"{self.report.address}:0")
            try:
                host = address.local(host) or host
                listener = address.listen(host, port)
            except OSError:  # Another node on this host has the port.
                return
            endpoint = f"{host}:{listener.getsockname()[1]}"
        with contextlib.ExitStack() as stack:
            stack.enter_context(listener or contextlib.nullcontext())
            if not (lease := Lease.claim(watch, endpoint, self.spec.digest)):
                return
            stack.callback(lease.release)
            if not self._is_current(watch):  # It may have been frozen since it last looked.
                return
            coordinator = Coordinator(
                self.spec, self._standing, lease.fence, AwakeClock(), self._last_received
            )
            # How long the lease was still rewritten after this node's last plan.
            missed = self._clock() - self._heard_at - (self._timeout - watch.seconds_left)
            coordinator.succeed(lease.replaced, was_absent=missed > self._timeout / 2)
            server = stack.enter_context(
                contextlib.closing(CoordinatorServer(coordinator, listener))
            )
            try:
                self._exchange(server)  # First, so that it is the first node.
                server.serve(self._secret)
                self._exchange_loop(server)
            except Superseded:
                if self.spec.launch.single_node and (
                    watch.alive() or self._standing.is_overtaken()
                ):
                    raise
            self._wait_for_followers(server)
        self._closing.wait(min(1.0, self._timeout / 4))  # Another node gets the first try.

    def _wait_for_followers(self, server: CoordinatorServer) -> None:
        """Keeps serving an `exit` plan until the other nodes have left, or for a node timeout."""
        deadline = self._clock() + self._timeout
        while self._plan.action == "exit" and len(server.coordinator.reports) > 1:
            if self._clock() > deadline:
                return
            threading.Event().wait(0.02)

    def _follow(self, endpoint: str, token: str, watch: LeaseWatcher) -> None:
        """Reports to the coordinator at `endpoint` for as long as it answers."""
        # A call to a lost coordinator must not outlast its lease.
        patience = min(1.0, self._timeout / 3, watch.seconds_left if token else 1.0)
        try:
            client = CoordinatorClient(endpoint, token, self._secret, max(0.01, patience))
        except WrongSecret:
            raise
        except OSError:
            return
        with contextlib.suppress(OSError), contextlib.closing(client):
            # The lease's silence then counts from the coordinator's, and not from our giving up.
            client.while_late = functools.partial(_look_at, watch)
            client.channel.socket.settimeout(self._timeout / 3)
            self._exchange(client)
            self._exchange_loop(client)
            client.exchange(replace(self.report, state="gone"))

    def _exchange_loop(self, channel: CoordinatorServer | CoordinatorClient) -> None:
        """Exchanges reports for plans until this node leaves or should give up the lease."""
        trained_at = self._clock()
        while not self._closing.is_set() and not self._stuck():
            steady = self._plan.action == "run" and self.report.state == "running"
            self._report_changed.wait(min(0.25, self._timeout / 10) if steady else 0.05)
            self._report_changed.clear()
            self._exchange(channel)
            if self._plan.round:
                trained_at = self._clock()
            stranded = self._has_trained and self._clock() - trained_at > 2 * self._timeout
            # Perhaps it is this node that is cut off, and the others are enough to go on.
            if (
                stranded
                and isinstance(channel, CoordinatorServer)
                and len(self._plan.nodes) < self.spec.counts[0]
            ):
                return

    def _exchange(self, channel: CoordinatorServer | CoordinatorClient) -> None:
        """Sends this node's report, and takes in the plan that answers it."""
        report = self.report
        plan = channel.exchange(replace(report, stopping=True) if self._stopping else report)
        if plan.action == "refuse":
            raise _refusal(plan, self.spec)
        self._heard_at = self._clock()
        self._has_trained = self._has_trained or bool(plan.round)
        if plan.nodes:  # Otherwise the coordinator has not taken this node in.
            self._standing.leases.add(plan.holder["token"])
            self._last_received = plan
        self._show(plan)

    def _show(self, plan: Plan) -> None:
        """Makes a plan visible to the supervisor. An `exit` plan is final."""
        if plan != self._plan and self._plan.action != "exit":
            self._plan = plan
            self._plan_changed.set()


def _look_at(watch: LeaseWatcher) -> None:
    with contextlib.suppress(OSError):
        watch.alive()


def _refusal(plan: Plan, spec: JobSpec) -> FatalError:
    """Says why the coordinator will not have this node."""
    if plan.exit_code:
        return NodeFault(f"this node leaves the run: {plan.message}")
    if plan.message:
        return node_fault(spec.launch, f"this node cannot join the run: {plan.message}")
    ours = spec.config
    theirs = plan.config
    keys = [key for key in theirs | ours if ours.get(key) != theirs.get(key)]
    if not keys:
        files = [f for f in plan.code | spec.code if plan.code.get(f) != spec.code.get(f)]
        return node_fault(
            spec.launch,
            f"{socket.gethostname()} has other code ({', '.join(files[:3])}) than the run was "
            f"launched with by {Holder(**plan.holder)}. A node can join only with the same; "
            "to change the code, stop the run and train again",
        )
    changes = "; ".join(
        f"{key} is {theirs.get(key)} there and {ours.get(key)} here" for key in keys
    )
    return InputError(
        f"the run is held by {Holder(**plan.holder)} with another config: {changes}. "
        "A node can join only with the same"
    )
