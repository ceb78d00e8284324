"""One launch at a time writes to a run."""

import sys
import time

import pytest
from testbed.helpers import PITSTOP, assert_identical, family, started, the_error, until

from trainer.checkpoint.storage import FileSystem
from trainer.run.lease import Lease, LeaseWatcher, Superseded
from trainer.utils.errors import InputError


def test_of_two_that_find_the_holder_dead_only_one_succeeds_it(tmp_path):
    (tmp_path / "lease.4").touch()  # Its maker died before it could say who it was.
    watches = [LeaseWatcher(tmp_path, 0.2) for _ in range(2)]
    assert [watch.wait() for watch in watches] == [False, False]
    winner, loser = map(Lease.claim, watches)
    assert loser is None
    with pytest.raises(InputError, match="in use by process"):
        Lease.take(tmp_path, 30)
    winner.release()
    assert not list(tmp_path.iterdir())


def succeed(lease):
    return until(lambda: Lease.claim(LeaseWatcher(lease.fence.folder, 30)))


def test_a_writer_that_thaws_just_before_its_commit_changes_nothing(tmp_path):
    old = FileSystem(tmp_path / "checkpoints")
    new = FileSystem(tmp_path / "checkpoints")
    old.take_over((lease := Lease.take(tmp_path, 30)).fence)
    for name in ("step_1", "step_2"):
        old.begin(name)
    old.commit("step_1", b"{}")
    new.take_over((successor := succeed(lease)).fence)
    for act in (
        lambda: old.commit("step_2", b"{}"),
        lambda: old.begin("step_3"),
        lambda: old.remove("step_1"),
        lambda: old.rename("step_1", "damaged"),
        lambda: old.take_over(lease.fence),
    ):
        with pytest.raises((OSError, Superseded)):
            act()
    lease.release()
    successor.fence.check()
    new.begin("step_2")
    assert [name for name in new.names() if not name.startswith(".")] == ["step_1"]
    successor.release()


@pytest.mark.parametrize("launcher", ["pitstop", pytest.param("python", marks=pytest.mark.slow)])
def test_a_live_holder_is_respected_and_a_frozen_one_replaced(
    text, new_run, tmp_path, capsys, launcher
):
    run = new_run()
    overrides = (
        *text,
        "task._target_=testbed.faults.Paced",
        "checkpoint.every=3",
        "train.steps=100",
    )
    arguments = run.arguments(*overrides, "task.seconds=0.1", "launch.node_timeout=1.5")
    command = (
        [PITSTOP, *arguments]
        if launcher == "pitstop"
        else [sys.executable, "-m", "trainer", *arguments[1:]]
    )
    with started(*command, log=tmp_path / "log") as holder:
        run.advance(5)
        run.train(*overrides, code=2)
        assert f"in use by process {holder.pid}" in the_error(capsys)
        frozen = family(holder)
        for process in frozen:
            process.suspend()
        time.sleep(0.1)
        before = run.train(*overrides).fingerprint()
        for process in frozen:
            process.resume()
        assert holder.wait(60) == 1
    assert "taken over" in (tmp_path / "log").read_text()
    after = run.fingerprint()
    assert {name for name in before | after if before.get(name) != after.get(name)} <= {
        str(run.path / "logs" / "attempt0_rank0.log")
    }
    assert_identical(run, new_run().train(*overrides))
