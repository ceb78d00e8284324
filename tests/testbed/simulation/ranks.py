"""Stand-ins for the ranks, one on each node. They use the real fence and run directory."""

import contextlib

from testbed.simulation.kernel import Event, Process, Thread, here, sleep
from trainer.health import failures
from trainer.health.failures import Failure
from trainer.health.rank_status import RankStatus
from trainer.utils.errors import FatalError, NodeFault, SaveError, using_storage

SAVE_EVERY = 4
HANG_TIMEOUT = 8.0
_LOST_PEER = "RuntimeError: connection closed by peer"


class Rank:
    """What a supervisor sees as `Ranks`. Like a replica, each leaves its state in its node."""

    durations = ()
    unsaved = None
    attached = False
    sizes = ()

    def __init__(self, world, assignment, job):
        self.world = world
        self.node = here()
        self.number = assignment.node
        self.given = job.supervision
        self.servers = self.given["memory"].servers
        self.peers = world.rounds.setdefault(self.given["memory"].round, [None] * assignment.nodes)
        self.peers[self.number] = self
        self.gpus = self
        self.count, self.fault, self.sources = 0, "", {}
        self.step = 0
        self.failures = []
        self.values = [None]
        self.done = self.ended = self.stuck = self.stop = False
        self.moved_at = world.kernel.now
        self.changed = Event()
        self.process = Process(world.kernel, self.node.host)
        self.node.rank = self
        world.guarantees.rank_starts(self)
        if not self.number:
            Thread(self._lead, process=self.process).start()

    def poll(self, timeout):
        self.changed.wait(timeout)
        if self.node.broken and not (self.done or self.failures):
            self.fail(failures.from_exception(self.number, self.step, NodeFault("it lost a GPU")))
        reads = self.given["proven"] and not (self.done or self.failures)
        if reads and self.node.host in self.world.without_data:
            self.node.has_lacked_data = True
            self.fail(Failure(self.number, "data", "no data", self.step, bad_input=True))
        if not (self.done or self.failures):
            for peer in filter(None, self.peers):
                if peer.ended and not peer.done and self._reaches(peer.node):
                    self.fail(Failure(self.number, "crash", _LOST_PEER, self.step, secondary=True))
                    return

    def readings(self):
        idle = self.world.kernel.now - self.moved_at
        status = RankStatus(self.step, idle=idle, allowed=HANG_TIMEOUT, waiting=not self.stuck)
        return [vars(status) | {"rank": self.number, "silent": False, "frozen": False}]

    def send_order(self, order, argument=None):
        if order == "stop":
            self.stop = True
        else:
            self.servers = argument

    def end(self, stacks=None):
        self.ended = True
        self.process.end()

    def fail(self, failure):
        self.failures.append(failure)
        self.changed.set()
        self.end()

    def _reaches(self, node):
        return self.world.network.reaches(self.node.host, node.host)

    def _barrier(self):
        sleep(0.2)
        while not all(
            peer
            and peer.process.alive
            and not (peer.node.frozen or peer.stuck)
            and self._reaches(peer.node)
            for peer in self.peers
        ):
            sleep(0.2)
        for peer in self.peers:
            peer.moved_at = self.world.kernel.now

    def _lead(self):
        """Rank 0 acts for the whole round."""
        try:
            self._barrier()
            complete = self.world.saved >= self.world.schedule.steps or self._train(self._start())
        except (FatalError, SaveError) as error:
            # A launch that has no state yet does not wait for storage.
            self.world.guarantees.faults += not self.given["proven"]
            self.fail(failures.from_exception(0, self.step, error))
            return
        for peer in self.peers:
            peer.values = [complete]
            peer.done = not peer.ended
            peer.changed.set()

    def _start(self):
        world = self.world
        fence = self.given["fence"]
        hosts = {host for host, _ in self.servers}
        holders = [
            node
            for node in world.nodes
            if node.alive and not node.frozen and self._reaches(node)
            if node is self.node or (node.host in hosts and node.config == self.node.config)
        ]
        step = max(world.saved, *(node.memory for node in holders))
        with using_storage(world.run.path), self._at_once():
            fence.check()
            world.run.begin_attempt(None, {}, fence.holder.token)
            world.guarantees.attempt_begins(self, step)
        return step

    @contextlib.contextmanager
    def _at_once(self):
        """The storage fences a rank's writes by renames, which tests of their own cover."""
        self.world.disk.call()
        self.process.atomic = True
        try:
            yield
        finally:
            self.process.atomic = False

    def _train(self, step):
        world = self.world
        fence = self.given["fence"]
        command = world.schedule.command
        asked = signalled = False
        while not (asked or signalled or step >= world.schedule.steps):
            self._barrier()
            step += 1
            world.guarantees.step_ends(self, step)
            for peer in self.peers:
                peer.step = 0 if command else step
                peer.node.memory = 0 if command else step
            signalled = any(peer.stop for peer in self.peers)
            with contextlib.suppress(OSError):
                fence.check_if_due()
                asked = not command and world.run.stop_requested(fence.holder.token)
                if not step % SAVE_EVERY:
                    self._save(step)
        complete = asked or step >= world.schedule.steps
        while True:
            try:
                self._save(step, "" if command else "finish" if complete else "interrupted")
                return complete
            except OSError as error:
                if any(peer.stop for peer in self.peers):
                    raise SaveError(str(error)) from None
                self._barrier()

    def _save(self, step, event=""):
        world = self.world
        with self._at_once():
            self.given["fence"].check()
            if step > world.saved:
                world.run.event("checkpoint", step=step)
                world.guarantees.checkpoint_is_committed(self, step)
                world.saved = step
            if event:
                world.run.event(event, step=step)
                world.guarantees.round_ends(event)


def run_round(world, assignment, job, watch):
    rank = Rank(world, assignment, job)
    watch(rank)
    rank.end()
    return rank
