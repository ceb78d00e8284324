"""Ends a run: through its directory if it is running, and otherwise through its scheduler."""

import contextlib
import time

from launch.schedulers.lookup import SCHEDULERS, job_of
from trainer.run.directory import RunDir
from trainer.run.lease import LeaseWatcher
from trainer.utils.errors import FatalError, InputError

# The lease timeout to assume for a holder that has not yet written its own.
_LEASE_TIMEOUT = 30.0
_LONGEST_WAIT = 600.0


def ask_to_stop(run: RunDir, wait: bool) -> bool:
    """Asks the lease's holder to save and stop. Returns whether there was a holder to ask."""
    watch = LeaseWatcher(run.path, _LEASE_TIMEOUT)
    asked = ""
    while watch.alive() is not False:
        # The request is made again if another node takes the lease over.
        if watch.holder and watch.holder.token not in ("", asked):
            try:
                run.request_stop(asked := watch.holder.token)
            except OSError as error:
                raise InputError(f"cannot write to {run.path}: {error.strerror}") from None
            print(f"asked {watch.holder} to save and stop", flush=True)
            if not wait:
                return True
        time.sleep(0.1)
    if (
        not asked and run.exists()
    ):  # Nodes may be left that are frozen, or about to claim the lease.
        with contextlib.suppress(OSError):
            run.request_stop("nobody")
    return bool(asked)


def cancel_job(run: RunDir, namespace: str | None, wait: bool) -> bool:
    """Cancels the run's job through its scheduler. Returns whether it found a job.

    This is for a job that is queued or starting, or whose volume this machine does not see.
    """
    try:
        job = job_of(run, namespace)
    except FatalError:
        if not run.job():
            run.identity()
        raise
    if not job:
        return False
    if job.active:
        SCHEDULERS[job.scheduler].cancel(job)
    print(f"{job}; {'cancelling it' if job.active else 'nothing to stop'}", flush=True)
    deadline = time.monotonic() + _LONGEST_WAIT
    while wait and (job := job_of(run, namespace)) and job.active:
        if time.monotonic() > deadline:
            raise FatalError(f"{job} after {_LONGEST_WAIT:g} s; one of its nodes may be off")
        time.sleep(2)
    return True
