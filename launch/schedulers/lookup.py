"""From a run directory to its scheduler's job."""

import shutil

from launch.schedulers import k8s, slurm
from launch.schedulers.jobs import Job, Scheduler
from trainer.run.directory import RunDir

SCHEDULERS: dict[str, Scheduler] = {"slurm": slurm, "k8s": k8s}


def job_of(run: RunDir, namespace: str | None = None) -> Job | None:
    """It raises if the scheduler cannot be asked."""
    match record := run.job():
        case {"scheduler": "slurm"}:
            return slurm.inspect(record)
        case {"scheduler": "k8s"}:
            return k8s.inspect(record)
    if not run.exists() and run.path.is_absolute() and shutil.which("kubectl"):
        return k8s.find(str(run.path), namespace)
    return None
