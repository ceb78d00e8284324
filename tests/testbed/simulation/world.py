"""Plays one schedule: real supervisors on virtual hosts, and the faults that strike them."""

import heapq
import itertools
import json
import math

from launch.schedulers.stopping import ask_to_stop
from launch.supervisor.node import Workload, supervise
from launch.supervisor.rendezvous.messages import JobSpec
from testbed.simulation.disk import Disk
from testbed.simulation.guarantees import Guarantees, require
from testbed.simulation.kernel import Kernel, Process, Thread, here
from testbed.simulation.network import Network
from trainer.config.schema.placement import LaunchConfig, PlacementConfig, RunConfig
from trainer.health.failures import Failure
from trainer.run.directory import RunDir
from trainer.utils.errors import InputError
from trainer.utils.signals import StopFlag

NODE_TIMEOUT = 3.0
JOIN_TIMEOUT = 30.0
# How long a run may take to train again, or to end, once nothing is wrong any more.
PATIENCE = 60.0


class Node(Process):
    """A supervisor's process, and the truth about it."""

    def __init__(self, world, host, config):
        super().__init__(world.kernel, host)
        self.config = config
        self.launch = world.launch
        self.born = world.kernel.now
        self.stop = StopFlag()
        self.id = self.rank = self.outcome = None
        # The step of its snapshot, when it took that, and when its last trouble ended.
        self.memory = 0
        self.trained_at = self.troubled_until = -1.0
        self.ended_at = math.inf
        self.has_looked = self.has_seen_a_round = self.broken = False
        self.has_lacked_data = self.finished = self.superseded = self.asked_to_stop = False

    def freeze(self, frozen):
        for process in filter(None, (self, self.rank and self.rank.process)):
            process.frozen = frozen
            if not frozen:
                process.thaw()

    def end(self, closing=True):
        super().end(closing)
        self.ended_at = self.kernel.now
        if self.rank:
            self.rank.process.end()
            self.rank.ended |= closing


class World:
    def __init__(self, schedule):
        self.schedule = schedule
        self.kernel = Kernel(schedule.seed, schedule.grain)
        self.disk = Disk()
        self.network = Network()
        self.guarantees = Guarantees(self)
        self.launch = LaunchConfig(
            nodes=schedule.nodes,
            min_nodes=schedule.min_nodes,
            spares=schedule.spares,
            node_timeout=NODE_TIMEOUT,
            join_timeout=JOIN_TIMEOUT,
            endpoint="h0:29400" if schedule.endpoint else None,
        )
        self.nodes = []
        self.without_data = set()
        self.rounds = {}
        self.lines = []
        self.saved = self.stops = self.config = 0
        self._hosts = (f"h{number}" for number in itertools.count())
        self._mending = []
        self._lease_back_at = 0.0
        self._order = itertools.count()

    def log(self, line, who=None):
        self.lines.append((self.kernel.now, who or f"{here().host}", line))

    def play(self):
        self.run = RunDir("/run")
        for _ in range(self.launch.all_nodes):
            self._start(self.config)
        for fault in self.schedule.faults:
            self._pass(fault.after)
            self._strike(fault)
        while self._mending:
            self._pass(self._mending[0][0] - self.kernel.now)
        for node in self.nodes:
            node.trap = None
        self._require_recovery_and_a_stop()

    def _pass(self, seconds):
        until = self.kernel.now + seconds
        while True:
            # In short steps, since a trap may add to the heap meanwhile.
            due = self._mending[0][0] if self._mending else math.inf
            self.kernel.run(min(until, due, self.kernel.now + 1))
            if self._mending and self._mending[0][0] <= self.kernel.now:
                heapq.heappop(self._mending)[-1]()
            elif self.kernel.now >= until:
                return

    def _wait_until(self, condition, guarantee):
        deadline = self.kernel.now + PATIENCE
        while not condition():
            require(self.kernel.now < deadline, guarantee, [node.host for node in self.live])
            self._pass(0.5)

    def _require_recovery_and_a_stop(self):
        """With all mended, the nodes that are left train, as many as fit, or have ended."""
        healed_at = self.kernel.now
        self.log("all is mended", "world")

        def settled():
            live = [node for node in self.live if not node.broken]
            training = [
                node for node in live if node.trained_at > healed_at and not node.rank.ended
            ]
            if any(node.asked_to_stop or node.finished or node.superseded for node in live):
                return False
            if len(live) < self.schedule.min_nodes:
                return True
            failures = {line for _, _, line in self.lines if " failed" in line}
            shut_out = len(failures) >= self.launch.max_node_failures or any(
                node.has_lacked_data for node in live
            )
            wanted = self.schedule.min_nodes if shut_out else min(len(live), self.schedule.nodes)
            return len(training) >= wanted and all(
                node.config == training[0].config and node.has_seen_a_round for node in live
            )

        self._wait_until(settled, "the run goes on or ends once all is mended")
        self._stop(wait=True)
        self._wait_until(lambda: not self.live, "pitstop stop ends every node")

    @property
    def live(self):
        return [node for node in self.nodes if node.alive]

    @property
    def lasting_faults(self):
        return len(self._mending)

    def has_had_too_few(self, node):
        """Whether, within the last `join_timeout`, the node has lacked the others that it needs."""
        since = self.kernel.now - JOIN_TIMEOUT
        company = [
            other
            for other in self.nodes
            if other.config == node.config and not other.broken
            if other.born < since + 2 * NODE_TIMEOUT and other.ended_at > self.kernel.now - 10
        ]
        # Nobody may lead at first but the node at the endpoint, and nobody while the disk is full.
        leaderless = not any(one.has_seen_a_round for one in company) or any(
            fault.lasts > JOIN_TIMEOUT for fault in self.schedule.faults
        )
        unreachable = self.schedule.endpoint and leaderless and not node.has_seen_a_round
        return len(company) < self.schedule.min_nodes or unreachable

    def _start(self, config, host=None):
        if self.kernel.now < self._lease_back_at:  # It may claim a lease that has been deleted.
            for other in self.nodes:
                other.troubled_until = max(other.troubled_until, self.kernel.now + 2 * NODE_TIMEOUT)
        node = Node(self, host or next(self._hosts), config)
        self.nodes.append(node)
        schedule = self.schedule
        counts = list(range(schedule.min_nodes, schedule.nodes + 1))
        spec = JobSpec(self.launch, counts, 1, {"lr": config}, schedule.command, retry_seconds=3600)
        placement = PlacementConfig(RunConfig("/run"), self.launch, None, None)
        work = Workload(placement, spec, None, (), [], self.kernel.now)

        def main():
            try:
                outcome = supervise(work, node.stop)
            except Exception as error:
                outcome = error
            node.end()
            self.guarantees.supervisor_ends(node, outcome)

        self.log(f"starts with config {config}", node.host)
        Thread(main, process=node).start()

    def _stop(self, wait):
        user = Process(self.kernel, "login")
        self.stops += 1
        asked = [node for node in self.live if node.has_looked]

        def main():
            try:
                if not ask_to_stop(self.run, wait) and (self.disk.full or not self.run.exists()):
                    return
            except (InputError, OSError) as error:  # The user sees that it has not worked.
                self.log(f"fails with {error}")
                return
            self.log("has run pitstop stop")
            for node in asked:
                node.asked_to_stop = True

        Thread(main, process=user).start()

    def _victim(self, number):
        holders = [
            json.loads(content)["pid"]
            for name, (content,) in self.disk.folders.get("/run", {}).items()
            if name.startswith("lease.") and content
        ]
        live = sorted(self.live, key=lambda node: node.pid not in holders)
        return live[number % len(live)] if live else None

    def _lasting(self, fault, nodes, begin, end):
        def mend():
            self.log(f"{fault.kind} ends", "world")
            end()

        until = self.kernel.now + fault.lasts
        for node in nodes:
            node.troubled_until = max(node.troubled_until, until + NODE_TIMEOUT)
        begin()
        heapq.heappush(self._mending, (until, next(self._order), mend))

    def _strike(self, fault):
        node = self._victim(fault.node)
        if node and fault.operation and fault.kind in ("kill", "power off", "freeze"):

            def spring():
                node.trap = None
                self._apply(fault, node)

            node.trap, node.trap_in = spring, fault.operation
        elif node or fault.kind == "relaunch":
            self._apply(fault, node)

    def _apply(self, fault, node):
        self.log(f"{fault.kind}: {node and node.host}", "world")
        self.guarantees.faults += 1
        rank = node and node.rank and node.rank.process.alive and node.rank
        disk = self.disk
        files = disk.folders.get("/run", {})
        match fault.kind:
            case "kill rank" if rank:
                rank.fail(Failure(rank.number, "crash", "killed by SIGKILL", rank.step))
            case "hang rank" if rank:
                rank.stuck = True
            case "break node" if rank and rank.given["proven"]:
                node.broken = True
            case "sick node" if rank:
                rank.fault = "its GPU reports Xid 79"
            case "kill" | "power off":
                node.end(closing=fault.kind == "kill")
            case "signal":
                node.stop.raised = True
            case "freeze":
                self._lasting(fault, [node], lambda: node.freeze(True), lambda: node.freeze(False))
            case "partition":
                cut = self.network.cut_off
                self._lasting(
                    fault,
                    self.nodes,
                    lambda: cut.add(node.host),
                    lambda: (cut.discard(node.host), self.network.heal()),
                )
            case "join":
                self._start(self.config)
            case "join with another config":
                self._start(-len(self.nodes))
            case "stop" | "stop and do not wait":
                self._stop(wait=fault.kind == "stop")
            case "relaunch":
                self._relaunch(fault)
            case "full disk" if not disk.full:
                self._lasting(
                    fault,
                    [],
                    lambda: setattr(disk, "full", True),
                    lambda: setattr(disk, "full", False),
                )
            case "disk errors" | "hung mount":
                hosts = {one.host for one in (self.live if fault.node > 1 else [node])}
                broken = disk.failing if fault.kind == "disk errors" else disk.hung
                self._lasting(
                    fault,
                    self.nodes,
                    lambda: broken.update(hosts),
                    lambda: (broken.difference_update(hosts), disk.mend()),
                )
            case "data away":
                away = self.without_data
                hosts = {one.host for one in (self.live if fault.node > 1 else [node])}
                self._lasting(
                    fault, [], lambda: away.update(hosts), lambda: away.difference_update(hosts)
                )
            case "lose the lease" if "run.json" in files:
                self._lease_back_at = self.kernel.now + 1
                for name in [name for name in files if name.startswith("lease.")]:
                    del files[name]
            case "lose run.json":
                files.pop("run.json", None)

    def _relaunch(self, fault):
        """The user kills the nodes that can be reached, and starts again, mostly with an edit."""
        hosts = []
        for node in self.live:
            if not node.frozen and node.host not in self.network.cut_off:
                node.end()
                hosts.append(node.host)
        self.config += bool(fault.node)
        for host in [*hosts, *[None] * self.launch.all_nodes][: self.launch.all_nodes]:
            self._start(self.config, host)
