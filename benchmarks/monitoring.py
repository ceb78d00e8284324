"""What default monitoring costs, timed directly, in the Shakespeare recipe."""

import argparse
import contextlib
import functools
import statistics
import tempfile
import time
from collections import Counter

from launch.supervisor import fork_server
from launch.supervisor.ranks import run_ranks
from trainer.health.failures import Failure
from trainer.training.callbacks.monitoring import Monitoring

STEPS = 500


def measure(text, folder):
    """This rank's shares of the step, and the alarms. It runs in a rank."""
    from trainer.config.compose import compose
    from trainer.health.sensors import Sensors
    from trainer.run.directory import RunDir
    from trainer.training import loop, worker
    from trainer.utils.step_timer import StepTimer

    spent = Counter()

    def timing(owner, name, account, clock=time.perf_counter):
        function = getattr(owner, name)

        @functools.wraps(function)
        def timed(*arguments):
            start = clock()
            try:
                return function(*arguments)
            finally:
                spent[account] += clock() - start

        setattr(owner, name, timed)

    timing(loop, "train", "all")
    # Stragglers, checksums, the ledger and their files, with any wait for the other rank.
    timing(Monitoring, "_watch", "monitoring")
    timing(StepTimer, "_mark", "monitoring")
    timing(StepTimer, "through_backward", "monitoring")
    timing(Sensors, "_read", "monitoring", time.thread_time)
    recipe = ["experiment=shakespeare", f"data.path={text}", "eval.every=0", "wandb.mode=disabled"]
    recipe += [f"train.stop_at={STEPS}", f"log.every={STEPS}", f"run.dir={folder}"]
    with contextlib.redirect_stdout(None):
        worker.run(compose(recipe))
    alarms = sum(event["event"] == "straggler" for event, _ in RunDir(folder).events.read())
    return spent["monitoring"] / spent["all"], alarms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="Tiny Shakespeare")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    fork_server.start("ddp")
    found = {1: [], 2: []}
    for _ in range(options.rounds):
        for ranks, results in found.items():
            with tempfile.TemporaryDirectory() as folder:
                each = run_ranks(ranks, measure, options.text, folder)
            assert not isinstance(each, Failure), each.traceback or each.reason
            results.append(max(each))
    for ranks, results in found.items():
        shares, alarms = zip(*results, strict=True)
        print(
            f"{ranks} rank(s): {statistics.median(shares):.2%} ({min(shares):.2%} to "
            f"{max(shares):.2%}) of the step; {sum(alarms)} alarms in {STEPS * len(shares)} steps"
        )


if __name__ == "__main__":
    main()
