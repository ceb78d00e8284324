"""What a heartbeat tells the supervisor, which reads it without torch."""

from dataclasses import dataclass, field

# The timeout for start-up, for a phase's first two beats, and for compiling.
START_TIMEOUT = 1800.0


@dataclass
class RankStatus:
    """What a rank reports about its progress, from which a hang and its culprit are found."""

    step: int = 0
    phase: str = "start"
    beats: int = 0
    # Seconds since the last sign of progress, and how many may pass before that is a hang.
    idle: float = 0.0
    allowed: float = START_TIMEOUT
    # The seconds of the start-up, and of each phase's longest pass, for the limits of a restart.
    durations: dict[str, float] = field(default_factory=dict)
    # On rank 0: the ranks whose nodes had better be replaced, with the reasons.
    unfit: dict[str, str] = field(default_factory=dict)
    # The hook and the callback that it is in, once its device has got through the step.
    callback: str = ""
    # The rest is filled in once a rank has stood still for a moment.
    place: str = ""
    waiting: bool = True
    in_users_code: bool = False
    # How many collectives it has started in each of its groups.
    collectives: dict[str, int] = field(default_factory=dict)
    # Whether its GPU has collectives still to complete, and whether it is inside one of them.
    gpu_behind: bool = False
    in_collective: bool = False
    # Whether its standard output is a pipe that is full.
    output_unread: bool = False
