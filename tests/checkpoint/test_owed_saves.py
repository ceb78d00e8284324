"""A step that no later one can stand in for gets its checkpoint, whatever happens to its save."""

import errno
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from testbed.faults import Paced
from testbed.helpers import assert_identical, the_error

from launch import cli

REQUESTED, BEST, MILESTONE, LAST = 4, 16, 28, 40
# The loss falls, so the first evaluation has the highest.
KEEP_BEST = ("checkpoint.keep=1", "checkpoint.keep_best=1", "checkpoint.best_mode=max")


class Requester:
    def on_step(self, run):
        if run.step == REQUESTED:
            run.save()


class BadDisk(Paced):
    """Strikes the first commit of each of those steps, while a dozen more are trained."""

    def __init__(self, fault, markers):
        super().__init__(seconds=0.06 if fault else 0)
        self.kind = fault
        self.markers = Path(markers)
        self.full_until = 0
        sys.addaudithook(self.audit)

    def audit(self, event, arguments):
        name = Path(arguments[1]).name if self.kind and event == "os.rename" else ""
        if not name.startswith("step_"):
            return
        marker = self.markers / name
        if int(name[5:]) in (REQUESTED, BEST, MILESTONE) and not marker.exists():
            marker.touch()
            if self.kind == "kill":
                time.sleep(0.7)
                os.kill(os.getpid(), signal.SIGKILL)
            self.full_until = time.monotonic() + 1
        if time.monotonic() < self.full_until:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("fault", "strategy", "ranks"), [("kill", "fsdp", 2), ("kill", "ddp", 2), ("full", "ddp", 1)]
)
def test_neither_a_kill_nor_a_full_disk_skips_it(text, new_run, tmp_path, fault, strategy, ranks):
    # Without a callback, the rank that survives under DDP has a replica of a later step.
    requests = (strategy, ranks) != ("ddp", 2)
    recipe = (
        *(*text, *KEEP_BEST, f"strategy={strategy}", f"train.steps={LAST}", f"eval.every={BEST}"),
        *(f"checkpoint.keep_every={MILESTONE}", f"task._target_={__name__}.BadDisk"),
        f"task.markers={tmp_path}",
        *[f"callbacks.requester._target_={__name__}.Requester"] * requests,
    )
    run = new_run().train(*recipe, f"task.fault={fault}", ranks=ranks)
    owed = [REQUESTED] * requests + [BEST, MILESTONE]
    struck = run.events("resume" if fault == "kill" else "checkpoint_failed")
    assert sorted({event["step"] for event in struck}) == owed
    assert set(owed) < {event["step"] for event in run.events("checkpoint")}
    assert [int(path.name[5:]) for path in run.checkpoints()] == [BEST, MILESTONE, LAST]
    unbroken = new_run().train(*recipe, "task.fault=null", ranks=ranks)
    assert_identical(run, unbroken)
    for index in (0, 1):
        torch.testing.assert_close(run.state(index), unbroken.state(index), rtol=0, atol=0)
    scores = json.loads((run.checkpoints()[0] / "manifest.json").read_text())["scores"]
    assert scores["val_loss"] == unbroken.column("val_loss")[0]


def test_a_best_step_that_is_evaluated_after_a_resume_is_kept(text, new_run, capsys):
    recipe = (*text, *KEEP_BEST, "train.steps=12")
    run = new_run().train(*recipe, "checkpoint.keep_best=0", "eval.every=0", "train.stop_at=4")
    run.train(*recipe, "eval.every=4")
    best, last = run.checkpoints()
    assert (best.name, last.name) == ("step_00000004", "step_00000012")
    for folder, advice in ((best, "or has been removed"), (last, "its save has not finished")):
        shutil.rmtree(folder)
        capsys.readouterr()
        assert cli.main(["export", str(run.path), "--step=best"]) == 2
        assert advice in the_error(capsys)
