"""What went wrong on a rank or a node, and which of several failures came first."""

import contextlib
import re
import signal
import traceback
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer.config.secrets import scrub
from trainer.utils.errors import (
    Corrupted,
    Diverged,
    FatalError,
    InputError,
    NodeFault,
    SaveError,
    SaveGivenUp,
    blame,
    was_raised_between_steps,
)

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|std::bad_alloc", re.IGNORECASE)
# torch's own allocator, the CUDA runtime, Triton, NCCL, cuBLAS and cuDNN each have their words.
_OUT_OF_GPU_MEMORY = re.compile(
    r"(CUDA|Cuda failure).{0,20}out of memory|Failed to CUDA (c|m)alloc"
    r"|CU(BLAS|DNN|SPARSE|SOLVER)_STATUS_\w*(ALLOC|DEVICE_ALLOCATION)_FAILED"
    r"|CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate"
)
_LOST_PEER = re.compile(
    r"gloo/transport|by peer|Broken pipe|NCCL (communicator|error)|connectFullMesh"
)
_LONGEST_TEXT = 20_000


@dataclass
class Failure:
    """One failure of a rank, or, if `rank` is None, of a node or of the whole run."""

    rank: int | None
    # The `cause` of the `failure` event, such as `crash` or `hang`.
    cause: str
    reason: str
    step: int = 0
    host: str = ""
    # The name of the node that it counts against.
    node: str = ""
    # The exception's class, if the same step would probably raise it again.
    error: str = ""
    traceback: str = ""
    # Whether it only follows from another rank's failure.
    secondary: bool = False
    # Set if a restart would not help.
    exit_code: int = 0
    # Whether files or software are at fault, and whether on several nodes.
    bad_input: bool = False
    on_several_nodes: bool = False
    # Whether its node is known to be at fault.
    node_fault: bool = False
    # After a failed save: which steps no checkpoint has.
    lost: str = ""
    # After running out of memory: the fields of the ranks' `MemoryUse`, and whether on a GPU.
    memory_use: dict[str, Any] = field(default_factory=dict)
    on_gpu: bool = False
    # Whether a callback or the data set has raised it, which a smaller pass would not change.
    between_steps: bool = False
    # After a hang in a callback: for how long that had run.
    callback_seconds: float = 0.0

    def __str__(self) -> str:
        who = (self.host or "training") if self.rank is None else f"rank {self.rank} on {self.host}"
        when = f" after step {self.step}" if self.step else ""
        return f"{who} failed{when}: {self.reason}"


class ReportedFailure(Exception):
    """Carries a failure that the rank has worked out by itself."""


def from_exception(rank: int, step: int, error: BaseException) -> Failure:
    """Classifies an exception that a rank has raised, with secrets scrubbed from its text."""
    if isinstance(error, ReportedFailure):
        return error.args[0]
    text = scrub("".join(traceback.format_exception(error)))[-_LONGEST_TEXT:]
    if isinstance(error, InputError):
        finder = rank if error.rank is None else error.rank
        failure = Failure(finder, "crash", scrub(str(error)), step, exit_code=2, bad_input=True)
        return replace(failure, on_several_nodes=error.on_several_nodes)
    if isinstance(error, NodeFault):
        return Failure(rank, "crash", scrub(str(error)), step, exit_code=1, node_fault=True)
    if isinstance(error, FatalError):
        cause = {Diverged: "diverged", SaveGivenUp: "save"}.get(type(error), "crash")
        return Failure(rank, cause, scrub(str(error)), step, exit_code=error.exit_code)
    if isinstance(error, SaveError):
        return Failure(rank, "save", scrub(str(error)), step, lost=error.lost)
    if isinstance(error, Corrupted):
        odd = rank if error.odd is None else error.odd
        return Failure(odd, "corruption", str(error), step, secondary=error.odd is None)
    name = type(error).__name__
    reason = scrub(f"{name}: {error}".partition("\n")[0].removesuffix(": "))[:500]
    if note := blame(error):
        reason += f" ({note})"
    failure = Failure(rank, "oom", reason, step, error=name, traceback=text)
    failure.between_steps = was_raised_between_steps(error)
    if _OUT_OF_GPU_MEMORY.search(str(error)):
        return replace(failure, on_gpu=True)
    secondary = name.startswith("Dist") or bool(
        isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))
    )
    cause = (
        "oom" if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)) else "crash"
    )
    repeatable = "" if secondary or isinstance(error, OSError) else name
    return replace(failure, cause=cause, error=repeatable, secondary=secondary)


def from_exit(rank: int, step: int, code: int, memory_ran_out: bool) -> Failure:
    """Classifies a process's exit code, which is negative if a signal killed it."""
    if code == -signal.SIGKILL and memory_ran_out:
        return Failure(rank, "oom", "out of memory, and killed by the kernel", step)
    if code >= 0:
        return Failure(rank, "crash", f"exited with code {code}", step)
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return Failure(rank, "crash", f"killed by {name}", step)


def oom_kills() -> int:
    """Returns how many processes the kernel has killed for lack of memory, or 0 if unknown."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/vmstat").read_text().partition("\noom_kill ")[2].split()[0])
    return 0


def first(failures: list[Failure]) -> Failure:
    """Returns the failure that most likely caused the others.

    The nodes' clocks differ, so the kind of failure decides, and then the order of arrival.
    """

    def priority(failure: Failure) -> tuple[bool, ...]:
        # NCCL's watchdog and gloo both abort a rank whose peer has failed.
        aborted = failure.reason.endswith("SIGABRT")
        raised = bool(failure.traceback) or failure.reason.startswith("exited")
        return not failure.exit_code, failure.secondary, not failure.bad_input, aborted, raised

    return min(failures, key=priority)
