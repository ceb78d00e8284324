"""What both schedulers are asked to run, and what they say of it."""

from dataclasses import dataclass
from typing import Protocol

from trainer.config.schema.placement import PlacementConfig


@dataclass(frozen=True)
class Submission:
    """A checked config, and the `pitstop` arguments that its job runs."""

    config: PlacementConfig
    # The arguments of `pitstop` on each node.
    arguments: list[str]
    # What to ask for on each node, if the config names no memory.
    memory_gib: int | None = None

    @property
    def is_user_command(self) -> bool:
        """Whether the job runs a user's command under `pitstop exec`."""
        return self.arguments[0] == "exec"


@dataclass(frozen=True)
class Job:
    """A scheduler's job, and its state when it was last asked for."""

    scheduler: str
    id: str
    # In the scheduler's words.
    state: str
    # Whether it is queued or running.
    active: bool
    detail: str = ""
    namespace: str | None = None
    # Slurm's cluster, if the job is not on the default one.
    cluster: str | None = None

    def __str__(self) -> str:
        name = f"Slurm job {self.id}" if self.scheduler == "slurm" else self.id
        detail = f" ({self.detail})" if self.detail else ""
        return f"{name} is {self.state}{detail}"


class Scheduler(Protocol):
    """The functions that each scheduler's module, `slurm` or `k8s`, provides."""

    def run_dir(self, config: PlacementConfig) -> str:
        """Returns `run.dir` as the job will see it."""

    def gpus(self, config: PlacementConfig) -> int:
        """Returns the number of GPUs that the job asks for on each node."""

    def names_memory(self, config: PlacementConfig) -> bool:
        """Whether the user has said how much memory the job asks for."""

    def sees_our_files(self, config: PlacementConfig) -> bool:
        """Whether the job sees this machine's files, so that they can be checked here."""

    def render(self, submission: Submission) -> str:
        """Returns the batch script or the manifests."""

    def submit(self, submission: Submission, text: str) -> Job:
        """Queues `text`, which `render` has returned, and returns the new job."""

    def logs_command(self, job: Job, config: PlacementConfig) -> str:
        """Returns a shell command that shows the job's output."""

    def cancel(self, job: Job) -> None:
        """Asks the scheduler to end the job."""
