"""The entry point of a forked rank, which reports to its supervisor and obeys its orders."""

import faulthandler
import os
import signal
import threading
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from launch.supervisor import store
from launch.supervisor.fork_server import end_with_supervisor
from launch.supervisor.ranks import Job
from trainer.distributed.world import destroy_world
from trainer.health import failures, heartbeat
from trainer.run import user_code
from trainer.training.supervision import Supervision, SupervisorConnection, exit_at_once
from trainer.utils import signals
from trainer.utils.channel import SECRET_VARIABLE
from trainer.utils.textfile import print_in_utf8


def main(
    job: Job, variables: dict[str, str], pipe: Connection, stacks: int, fork_marker: int
) -> NoReturn:
    """Runs the job in this rank, sends the outcome to the supervisor, and exits.

    `fork_marker` stays open, so that the supervisor can find the processes that this rank forks.
    """
    end_with_supervisor()
    print_in_utf8()
    os.environ.update(variables | store.VARIABLES)
    rank = int(variables["RANK"])
    os.environ.pop("PYTHONSAFEPATH", None)  # It was meant for the fork server alone.
    if not os.environ.get(SECRET_VARIABLE):  # An empty one counts as unset.
        os.environ.pop(SECRET_VARIABLE, None)
    for key, value in job.environment.items():
        os.environ.setdefault(key, value)
    faulthandler.register(signals.STACKS_SIGNAL, stacks)
    fields: dict[str, Any] = job.supervision or {"fence": None}
    supervision = Supervision(
        heartbeat=heartbeat.Heartbeat(job.hang_timeout, job.patience, job.durations),
        stacks=stacks,
        **fields,
    )
    arguments = (*job.arguments, supervision) if job.supervision else job.arguments
    connection = SupervisorConnection(pipe, supervision)
    supervision.tell = connection.send
    if job.sources is not None:
        user_code.pin(job.sources, lambda *source: connection.send("source", source))
    with supervision.stop.raised_by_signals(impatient=False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
        threading.Thread(target=connection.serve, daemon=True).start()
        try:
            value = job.function(*arguments)
        except BaseException as error:
            connection.send(
                "failed", failures.from_exception(rank, supervision.heartbeat.step, error)
            )
            connection.halt()
        connection.send("done", value)
        destroy_world()
        exit_at_once()
