"""`pitstop stop`. It goes through the run directory, so it works from any node that sees that."""

import time

from trainer.errors import InputError
from trainer.run.directory import RunDir
from trainer.run.lease import Watch
from trainer.settings.arguments import Parser

# For a holder that has not yet said how long it may be silent.
_TIMEOUT = 30.0


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="pitstop stop", description="Make a run save at the next step boundary, and exit 0."
    )
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("--no-wait", action="store_true", help="return without waiting for it")
    arguments = parser.parse_args(argv)
    run = RunDir(arguments.run_dir)
    watch = Watch(run.path, _TIMEOUT)
    if not watch.holder:
        run.identity()
    asked = ""
    while watch.alive() is not False:
        # Again if another node takes the lease over.
        if watch.holder and watch.holder.token not in ("", asked):
            try:
                run.request_stop(asked := watch.holder.token)
            except OSError as error:
                raise InputError(f"cannot write to {run.path}: {error.strerror}") from None
            print(f"asked {watch.holder} to save and stop", flush=True)
            if arguments.no_wait:
                return 0
        time.sleep(0.1)
    run.withdraw_stop()
    last = run.events.last()
    stopped = asked and last.get("event") == "finish"
    print(f"stopped at step {last['step']}" if stopped else f"{run.path} is not running")
    return 0
