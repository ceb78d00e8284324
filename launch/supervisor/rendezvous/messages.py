"""What a node and the coordinator tell each other: always the whole state, never a change."""

import functools
import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, Literal

from trainer.config.schema.placement import LaunchConfig


@dataclass(frozen=True)
class Report:
    """A node's whole state, which it sends to the coordinator again and again."""

    # A random id, new for each supervisor process.
    node: str
    host: str
    # The name under which the node's failures are counted.
    name: str
    address: str
    # A digest of what must be the same on all nodes.
    config: str
    # The port on which it would serve the next round's TCPStore.
    port: int = 0
    # When its supervisor began, in Unix time.
    launched_at: float = 0.0
    # The port on which it serves its snapshots, and whether it has trained in this launch.
    memory_port: int = 0
    has_trained: bool = False
    # The last round that it was given, and its state in that round.
    round: str = ""
    state: Literal["ready", "running", "done", "interrupted", "gone"] = "ready"
    step: int = 0
    # The last step that its ranks have taken in any round.
    reached: int = 0
    readings: list[dict[str, Any]] = field(default_factory=list)
    failures: list[dict[str, Any]] = field(default_factory=list)
    # What its GPUs' sensors say is wrong with one of them.
    fault: str = ""
    # It has had a signal, and will take no new round.
    leaving: bool = False
    # It has found a request of `pitstop stop` that came after its start.
    stopping: bool = False
    # Whether its user's script has called `attach`, and the numbers of ranks that suit its loop.
    attached: bool = False
    sizes: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    """The coordinator's answer to a report, which says what all nodes should do now.

    A round is one start of the ranks. `pause` ends it with a save, and `halt` ends it at once.
    """

    action: Literal["wait", "run", "pause", "halt", "exit", "refuse"] = "wait"
    round: str = ""
    # The nodes of the present round, or between rounds of the last one, in rank order.
    members: list[str] = field(default_factory=list)
    # All nodes that the coordinator hears from, with its own node first.
    nodes: list[str] = field(default_factory=list)
    # The nodes found slow or unhealthy, with the reasons. They are the last to become members.
    benched: dict[str, str] = field(default_factory=dict)
    # The nodes that cannot train any more, with the reasons. They stay to serve their snapshots.
    broken: dict[str, str] = field(default_factory=dict)
    # The nodes that stay for one more round even after a signal, since the data has kept them
    # from saving.
    staying: list[str] = field(default_factory=list)
    # The address and port of the round's TCPStore.
    address: str = ""
    port: int = 0
    # The address and port of each node's snapshots: the members in order, and then the others.
    servers: list[list[Any]] = field(default_factory=list)
    # The lease under which the round writes.
    holder: dict[str, Any] = field(default_factory=dict)
    # The number of recent failures, and the training time in which they came.
    failures: int = 0
    seconds: float = 0.0
    launched_at: float = 0.0
    # Multiplies the hang timeout.
    patience: float = 1.0
    # Whether the round is halted for a hang, so that the ranks should dump their stacks.
    hung: bool = False
    # Whether `pitstop stop` has asked this launch to stop.
    stopping: bool = False
    # Whether any round has taken a step.
    proven: bool = False
    # The fields of the `MemoryUse` with which the run has last run out of memory.
    out_of_memory: dict[str, Any] = field(default_factory=dict)
    # If the last round has failed: which steps only memory holds, and why, if it is the storage.
    lost: str = ""
    unsaved: str = ""
    # Whether the node waits for a run directory in which no lease can be claimed.
    outage: bool = False
    # The latest lines for the console, each with an id.
    news: list[list[str]] = field(default_factory=list)
    # Why it waits, exits or refuses the node.
    message: str = ""
    exit_code: int = 0
    traceback: str = ""
    # For a node that is refused: the config and the code to compare its own with.
    config: dict[str, Any] = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)

    def has_member(self, node: str) -> bool:
        """Whether a round is under way and `node` is one of its members."""
        return bool(self.round) and node in self.members


@dataclass(frozen=True)
class JobSpec:
    """What all nodes of a run have in common."""

    launch: LaunchConfig
    # The numbers of nodes that fit the layout.
    counts: list[int]
    ranks_per_node: int
    config: dict[str, Any]
    # True under `pitstop exec`.
    is_user_command: bool = False
    # The digests of the user's Python files.
    code: dict[str, str] = field(default_factory=dict)
    # For how long storage that fails is tried again.
    retry_seconds: float = 0.0

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the config keys and the code that must be equal on all nodes."""
        shared = json.dumps([self.config, self.code], sort_keys=True)
        return hashlib.sha256(shared.encode()).hexdigest()

    def largest_node_count(self, nodes: int) -> int:
        """Returns the largest node count up to `nodes` that fits the layout, or 0 if none does."""
        return max((count for count in self.counts if count <= nodes), default=0)
