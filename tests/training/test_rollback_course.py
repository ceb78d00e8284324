"""What a diverged run skips depends neither on restarts nor on when it happened to save."""

import json

import pytest
import torch
from testbed.faults import Fault
from testbed.helpers import assert_identical
from testbed.user_code import REGRESSION, Trap

from trainer.data.batching.order import SampleOrder
from trainer.utils.seeds import derive_seed

SIZE = 800


def poisoned(*steps):
    order = SampleOrder(SIZE, derive_seed(0, "train"))
    samples = [int(order.indices(8 * step - 8, 8 * step)[0]) for step in steps]
    return (*REGRESSION, f"data.size={SIZE}", f"data.poisoned={samples}")


def trapped(step):
    """The steps after `step` are not finite."""
    return (*poisoned(step), "data.poison=1000", f"model._target_={__name__}.Mortal")


class Mortal(Trap):
    fault = None

    def forward(self, x):
        if self.fault and self.training and not x.is_meta:
            self.fault()
        return super().forward(x)


def loss_with_a_fault(**fault):
    Mortal.fault = Fault(**fault)
    return torch.nn.MSELoss()


class Stopper:
    """Stops each launch after so many steps."""

    def __init__(self, steps):
        self.left = steps

    def on_step(self, run):
        self.left -= 1
        if not self.left:
            run.stop()


class Overflow:
    """Ruins the weights once, after step 6, and may ask for a save there."""

    def __init__(self, save):
        self.save = save
        self.done = False

    def on_step(self, run):
        if run.step == 6 and not self.done:
            self.done = True
            run.write_weights({k: v * torch.nan for k, v in run.read_weights().items()})
            if self.save:
                run.save()


def skips(run):
    return [event["skipped"] for event in run.events("rollback")]


def progress(run):
    return json.loads((run.checkpoints()[-1] / "manifest.json").read_text())["progress"]


def test_stops_in_and_between_two_divergences_change_nothing(new_run):
    recipe = (*trapped(8), "train.steps=20", "checkpoint.every=4")
    calm = new_run().train(*recipe)
    # Steps 9 to 18 diverge. They do so again on other data, since step 8 holds the harm.
    assert skips(calm) == [[8 * 8, 18 * 8], [4 * 8, 28 * 8]]
    run = new_run()
    stopper = f"callbacks.stopper._target_={__name__}.Stopper"
    for steps in (5, 1, 1, 4, 3, 8, 99):
        run.train(*recipe, stopper, f"callbacks.stopper.steps={steps}")
    run.assert_resumed_at(5, 6, 7, 11, 14, 12)
    assert skips(run) == skips(calm)
    assert progress(run) == progress(calm)
    assert_identical(run, calm)


def test_a_run_that_saves_by_time_skips_the_same_from_any_checkpoint(new_run, tmp_path):
    recipe = (*trapped(22), "train.steps=34")
    direct = new_run().train(*recipe, "checkpoint.every=12", ranks=2)
    assert skips(direct) == [[12 * 8, 32 * 8]]
    # Its only checkpoint is of step 3. A rank dies soon after the run has passed over the data.
    run = new_run().train(*recipe, "checkpoint.every=1h", "train.stop_at=3", ranks=2)
    fault = (f"task._target_={__name__}.loss_with_a_fault", "task.how=kill", "task.at=46")
    run.train(*recipe, "checkpoint.every=1h", *fault, f"task.marker={tmp_path}/killed", ranks=2)
    (rollback,) = run.events("rollback")
    assert (rollback["step"], rollback["skipped"]) == (3, [12 * 8, 32 * 8])
    resume = run.events("resume")[-1]
    assert resume["source"] == "replica"
    assert resume["step"] > 12
    assert progress(run) == progress(direct)
    assert_identical(run, direct)


def test_a_save_that_finds_the_overflow_first_changes_nothing(new_run):
    recipe = (*poisoned(), "train.steps=20", "checkpoint.every=4")
    recipe += (f"callbacks.overflow._target_={__name__}.Overflow",)
    calm, run = (new_run().train(*recipe, f"callbacks.overflow.save={s}") for s in (False, True))
    assert "after step 6" in run.events("rollback")[0]["reason"]
    assert skips(run) == skips(calm) == [[4 * 8, 16 * 8]]
    assert_identical(run, calm)


@pytest.mark.parametrize(("bad", "stop"), [((8, 9, 10), 7), ((3, 4), 4)])
def test_a_stop_does_not_make_a_short_streak_a_divergence(new_run, bad, stop):
    recipe = (*poisoned(*bad), "train.steps=10")
    run = new_run().train(*recipe, f"train.stop_at={stop}").train(*recipe)
    assert not run.events("rollback")
    assert progress(run)["skipped"] == [[8 * step - 8, 8 * step] for step in bad]
