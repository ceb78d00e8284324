"""The entry point of a rank that the user's own launcher started, or that runs alone."""

import contextlib
import datetime
import gc
import os
import signal
import sys
import time
import traceback

import psutil

from trainer.config.arguments import config_sources, launched, require_launcher, training_parser
from trainer.config.hydra_section import Launch
from trainer.config.schema import Config
from trainer.config.secrets import public_yaml, scrub
from trainer.run.launch_time import with_one_time
from trainer.run.stored_config import compose_or_reuse
from trainer.utils.errors import EXIT_INTERRUPTED, Corrupted, FatalError, InputError, SaveError
from trainer.utils.garbage import uncollected
from trainer.utils.output import printable
from trainer.utils.textfile import print_in_utf8

_REPORT_TIMEOUT = datetime.timedelta(seconds=30)


def main(argv: list[str], prog: str = "python -m trainer") -> int:
    """Trains as the command line `argv` says, and returns the exit code."""
    print_in_utf8()
    sys.excepthook = _print_traceback
    try:
        return _train(argv, prog)
    except FatalError as error:
        return _report_once(error) if launched() else error.report(scrub)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except RuntimeError:
        # A collective breaks when a peer leaves. If it reported an error, that is the cause.
        if launched() and (code := _reported_code()):
            return code
        raise
    except (SaveError, Corrupted) as error:
        message = "; ".join(filter(None, [str(error), getattr(error, "lost", "")]))
        return FatalError(message).report(scrub) if os.environ.get("RANK", "0") == "0" else 1


def _print_traceback(kind: type[BaseException], error: BaseException, stack: object) -> None:
    sys.stderr.write(printable(scrub("".join(traceback.format_exception(error)))))


def _train(argv: list[str], prog: str) -> int:
    # After a restart by torchrun, the launch began when torchrun itself started.
    restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    launched_at = psutil.Process(os.getppid()).create_time() if restarted else time.time()
    arguments = training_parser(prog).parse_intermixed_args(argv)
    if arguments.multirun:
        raise InputError(
            "--multirun needs fresh workers for each job; use pitstop train --multirun"
        )

    def compose(launch: Launch) -> Config:
        return compose_or_reuse(arguments.overrides, *config_sources(arguments), launch=launch)

    if arguments.print_config:
        config = compose(Launch())
        if os.environ.get("RANK", "0") == "0":
            sys.stdout.write(public_yaml(config))
        return 0
    config = with_one_time(compose, _launch_time)
    require_launcher(config.launch)
    with uncollected():  # Collections would take a third of the imports' time.
        from trainer.training import worker

        gc.freeze()
    return 0 if worker.run(config, launched_at=launched_at) else EXIT_INTERRUPTED


def _launch_time() -> float:
    from trainer.distributed.world import launch_time  # Only now is torch needed.

    return launch_time()


def _report_once(error: FatalError) -> int:
    """Prints `error` on the first rank to get here, and returns its exit code.

    The other ranks wait, or torchrun would kill that rank before it has printed.
    """
    from trainer.distributed.world import store

    try:
        first = store().add("error/claims", 1) == 1
    except (RuntimeError, ValueError):
        # The store has gone with the rank that printed, or it never existed.
        return error.exit_code if store.cache_info().currsize else error.report(scrub)
    with contextlib.suppress(RuntimeError):
        if first:
            store().set("error/code", str(error.report(scrub)))
        store().wait(["error/code"], _REPORT_TIMEOUT)
    return error.exit_code


def _reported_code() -> int | None:
    """The exit code of the error that some rank has printed, if any has."""
    from trainer.distributed.world import store

    with contextlib.suppress(RuntimeError):
        if store.cache_info().currsize and store().check(["error/code"]):
            return int(store().get("error/code"))
    return None
