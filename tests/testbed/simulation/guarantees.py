"""What docs/rendezvous.md guarantees, checked against what really happens on the virtual hosts."""

from trainer.utils.errors import EXIT_INTERRUPTED, FatalError


class Broken(BaseException):
    """Its arguments are the guarantee and the details. No handler of the product's catches it."""


def require(holds, guarantee, details=""):
    if not holds:
        raise Broken(guarantee, details)


class Guarantees:
    def __init__(self, world):
        self.world = world
        # The leases under which attempts have begun, in order, and the latest attempt's config.
        self.leases = []
        self.config = None
        self.furthest = 0
        # The faults that may have cost a restart since the run last got further.
        self.faults = 0

    def round_is_formed(self, coordinator):
        nodes = {node.id: node for node in self.world.nodes}
        members = [nodes[name] for name in coordinator.plan.members]
        require(len({node.config for node in members}) == 1, "members have one config")
        schedule = self.world.schedule
        require(schedule.min_nodes <= len(members) <= schedule.nodes, "their count fits")
        for name in coordinator.reports:
            rank = nodes[name].rank
            # Its last report may be older than a round that another coordinator has given it.
            if rank and rank.given["fence"].holder.token == coordinator.fence.holder.token:
                require(not rank.process.alive, "a round starts when no ranks are left", name)

    def rank_starts(self, rank):
        self.world.log(f"starts rank {rank.number} of {len(rank.peers)}")

    def attempt_begins(self, rank, step):
        world = self.world
        node = rank.node
        world.log(f"begins an attempt at step {step} with config {node.config}")
        self._may_write(rank, "begins an attempt")
        token = rank.given["fence"].holder.token
        if token not in self.leases:
            self.leases.append(token)
        if node.config != self.config:
            for other in world.nodes:
                other.superseded |= other.config != node.config and other.born < node.born
        self.config = node.config
        for other in [node] if node.launch.single_node else world.nodes:
            # A node that was in trouble since then may have been given up for lost.
            sound = other.alive and other.troubled_until < other.trained_at
            if sound and other.config == node.config and node.troubled_until < other.trained_at:
                require(step >= other.memory, "the newest state in memory is used", other.host)

    def _may_write(self, rank, what):
        require(not rank.node.superseded, "an earlier launch writes no more", what)
        require(not rank.node.finished, "a launch that has ended writes no more", what)
        token = rank.given["fence"].holder.token
        require(token not in self.leases[:-1], "a lost lease writes no more", what)

    def step_ends(self, rank, step):
        for peer in rank.peers:
            peer.node.trained_at = self.world.kernel.now
        if step > self.furthest:
            self.furthest = step
            self.faults = self.world.lasting_faults

    def checkpoint_is_committed(self, rank, step):
        self.world.log(f"commits step {step}")
        self._may_write(rank, "commits a checkpoint")
        require(rank.node.config == self.config, "the stored config is the one that trains")

    def round_ends(self, event):
        self.world.log(f"records {event}")
        for node in self.world.nodes:
            node.finished |= event == "finish" and node.has_looked

    def supervisor_ends(self, node, outcome):
        """A supervisor ends only for a reason that its user would accept."""
        world = self.world
        world.log(f"ends with {outcome!r}")
        node.outcome = outcome
        if outcome == 0:
            reason = world.stops or world.saved >= world.schedule.steps
            self._require_saved(node)
        elif outcome == EXIT_INTERRUPTED:
            reason = node.stop.raised
        elif isinstance(outcome, OSError | FatalError):
            reason = self._may_fail(node, str(outcome))
        else:
            raise outcome
        require(reason, "nothing that may pass ends the run", repr(outcome))

    def _require_saved(self, node):
        """A run that stops first saves what its memory holds, if it has the nodes for that."""
        world = self.world
        able = [
            other
            for other in world.nodes
            if other.config == node.config and other.born < node.trained_at - 1
            if other.alive or (other.outcome == 0 and other.ended_at > node.trained_at)
            if other.troubled_until < node.trained_at
            if not (other.broken or other.stop.raised)
        ]
        if node in able and len(able) >= world.schedule.min_nodes and not node.superseded:
            require(world.saved >= node.memory, "a run that stops has saved", node.memory)

    def _may_fail(self, node, message):
        world = self.world
        others = [other for other in world.nodes if other is not node]
        if node.stop.raised or node.broken:
            return True
        if "join_timeout" in message:
            return world.has_had_too_few(node)
        if "restarts without progress" in message:
            no_state = "cannot use" in message and not node.memory
            return no_state or world.schedule.command or self.faults > node.launch.max_restarts
        if "cannot join the run: no data" in message:
            return not node.memory
        if "lost a GPU" in message:
            return node.launch.single_node
        if any(words in message for words in ("config", "taken over", "in use by")):
            absent = "taken over" in message and node.troubled_until > 0 and others
            rivals = [one for one in others if one.config != node.config or node.launch.single_node]
            return absent or rivals
        # A node that has not yet met the others refuses a run directory that does not work.
        return not node.has_seen_a_round and ("No space" in message or "Input/output" in message)
