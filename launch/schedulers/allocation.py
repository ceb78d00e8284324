"""The job that a supervisor runs in. Our templates name it in `PITSTOP_JOB`.

Under a script of the user's own it is absent, and the job is then left alone.
"""

import contextlib
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from launch.schedulers.tools import Refused, call
from trainer.config.schema.placement import LaunchConfig
from trainer.utils.errors import FatalError, InputError, NodeFault

_PROBE_SECONDS = 5.0


@dataclass(frozen=True)
class Allocation:
    """The scheduler's job that this supervisor runs in."""

    # The job as the run directory records it. It is empty without `PITSTOP_JOB`.
    job: dict[str, str]

    @property
    def fixed_size(self) -> bool:
        """Whether a lost node is gone for good, as under Slurm."""
        return self.job.get("scheduler") == "slurm"

    @property
    def replaces_nodes(self) -> bool:
        """Whether the scheduler replaces a lost node, as Kubernetes does."""
        return self.job.get("scheduler") == "k8s"

    @property
    def is_requeued(self) -> bool:
        """Whether Slurm has started this same job before."""
        return self.fixed_size and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"

    def record_exit(self, code: int) -> None:
        """Tells the batch script how the run has ended, since the status of srun may not."""
        if file := os.environ.get("PITSTOP_EXIT_FILE"):
            with contextlib.suppress(OSError):
                Path(file).write_text(f"{code}\n")

    def requeue_or_cancel(self, requeue: bool, short_handed: bool, no_kill: bool) -> None:
        """Requeues or cancels the job in the batch script's place, after the loss of a node.

        `srun` waits until Slurm has marked that node down. And if it was the batch host, a job with
        `--no-kill` stays RUNNING, with no script to end it.
        """
        if not (requeue and short_handed) and (not no_kill or _srun_answers()):
            return
        job = self.job["id"]
        fields = "--Format=State,Reason,PreemptTime"
        for pause in (5, 20, 0):
            try:
                state, reason, preempted = call("squeue", "-h", "-j", job, fields).split()
                if requeue and (state == "RUNNING" or reason == "TimeLimit" or preempted != "N/A"):
                    call("scontrol", "requeue", job)
                elif state == "RUNNING":
                    call("scancel", job)
                return
            except Refused:
                time.sleep(pause)
            except (FatalError, ValueError):  # A container has no Slurm commands.
                return


def node_fault(launch: LaunchConfig, message: str) -> FatalError:
    """Returns the error to raise for a fault of this node, such as a missing GPU.

    In a job of several nodes, one node's broken hardware must not pass for a bad config.
    """
    return (NodeFault if current().job and not launch.single_node else InputError)(message)


def current() -> Allocation:
    """Returns the allocation that `PITSTOP_JOB` names, or an empty one."""
    match os.environ.get("PITSTOP_JOB", "").split("/"):
        case ["slurm"] if "SLURM_JOB_ID" in os.environ:
            name = os.environ.get("SLURM_JOB_NAME", "")
            job = os.environ["SLURM_JOB_ID"]
            # The plain id of one task of an array stands for all of them.
            if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
                job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
            return Allocation({"scheduler": "slurm", "id": job, "name": name})
        case ["k8s", namespace, kind, name]:
            return Allocation({"scheduler": "k8s", "id": f"{kind}/{name}", "namespace": namespace})
    return Allocation({})


def _srun_answers() -> bool:
    host = os.environ.get("SLURM_SRUN_COMM_HOST")
    port = os.environ.get("SLURM_SRUN_COMM_PORT")
    try:
        if host and port:
            socket.create_connection((host, int(port)), _PROBE_SECONDS).close()
    except OSError:
        return False
    return True
