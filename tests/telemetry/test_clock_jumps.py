"""The ledger goes by the time that has passed, whatever the wall clocks say."""

import time
from pathlib import Path

import pytest
from testbed.faults import Paced

from trainer.run import ledger
from trainer.run.directory import RunDir
from trainer.telemetry.accounts import open_totals

TWO_DAYS = 48 * 3600


class WrongClock(Paced):
    """The wall clock is off by `seconds` until the rank has been killed."""

    def __init__(self, seconds, marker):
        super().__init__(how="kill", at=5, rank=0, marker=marker)
        right = time.time
        if not Path(marker).exists():
            time.time = lambda: right() + seconds


@pytest.mark.parametrize(("seconds", "restarts"), [(-TWO_DAYS, 1), (-1800, 0)])
def test_a_jump_of_the_clock_is_charged_to_no_account(text, new_run, tmp_path, seconds, restarts):
    task = (f"task._target_={__name__}.WrongClock", f"task.marker={tmp_path}/killed")
    task += (f"task.seconds={seconds}", f"launch.max_restarts={restarts}")
    start = time.monotonic()
    run = new_run().train(*text, *task, "train.steps=8", code=1 - restarts)
    passed = time.monotonic() - start
    assert run.failures() == [("crash", 0)]
    statement = ledger.statement(RunDir(run.path))
    # Spans begin and end at separate readings of the clock, and may overlap by milliseconds.
    assert 0 < statement["seconds"]["recovery"] < statement["wall_seconds"] < passed + 1
    assert statement["seconds"]["queueing"] == 0


@pytest.mark.parametrize(
    ("clocks", "recovery"), [({"spare": 5.0, "last": 930.0}, 30), ({"spare": 5.0}, 600)]
)
def test_a_new_first_node_with_another_time_adds_no_days(tmp_path, clocks, recovery):
    """Without any clock of the last row, the launch's own age is the limit."""
    run = RunDir(tmp_path)
    then = time.time() - TWO_DAYS
    run.ledger.append(vars(ledger.Totals(then, then, ranks=2, clocks={"lost": 7.0, "last": 900.0})))
    run.event("failure", step=0)
    assert ledger.statement(run)["wall_seconds"] == 0
    totals, _ = open_totals(run, 600, True, clocks, 2)
    assert totals.seconds["recovery"] == sum(totals.seconds.values()) == recovery
