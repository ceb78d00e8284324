"""A loss or gradient that is not finite reaches neither the weights nor a checkpoint."""

import json

import pytest
import torch
from testbed.helpers import assert_same_curve, the_error
from testbed.user_code import REGRESSION

from trainer.data.batching.order import SampleOrder
from trainer.optim.update import LossScale
from trainer.utils.seeds import derive_seed

# Five steps are one epoch, so exactly one of them meets the bad sample.
POISONED = (*REGRESSION, "data.poisoned=[17]", "train.steps=5", "checkpoint.every=1")


@pytest.mark.parametrize(
    "extra", [("model.batch_norm=true",), ("optimizer._target_=torch.optim.RMSprop",)]
)
def test_a_bad_sample_on_one_rank_skips_its_step_on_all(new_run, extra):
    run = new_run().train(*POISONED, *extra, "checkpoint.keep=9", ranks=2)
    (skipped,) = [event["step"] for event in run.events("step_skipped")]
    assert [row["step"] for row in run.rows() if row["loss"] is None] == [skipped]
    for index in range(len(run.checkpoints())):
        assert all(tensor.isfinite().all() for tensor in run.state(index).values())
    assert run.state()["optimizer.layers.0.weight.step"] == 4
    progress = json.loads((run.checkpoints()[-1] / "manifest.json").read_text())["progress"]
    assert progress["skipped"] == [[8 * skipped - 8, 8 * skipped]]


def test_skipping_keeps_the_one_curve(new_run):
    run = new_run().train(*POISONED, ranks=3)
    assert run.events("step_skipped")
    assert_same_curve(run, new_run().train(*POISONED))


@pytest.mark.parametrize(
    ("loss", "steps"),
    [("infinite_with_a_finite_gradient", 50), ("finite_with_an_infinite_gradient", 3)],
)
def test_a_run_that_only_skips_fails_without_a_restart(new_run, capsys, loss, steps):
    overrides = (
        f"task._target_=testbed.user_code.{loss}",
        f"train.steps={steps}",
        "checkpoint.every=1",
    )
    run = new_run().train(*REGRESSION, *overrides, ranks=2, code=1)
    assert "not been finite since step 1" in the_error(capsys)
    assert len(run.rows()) == min(steps, 10)
    assert len(run.events("worker_start")) == 2
    assert not run.checkpoints()


def test_weights_that_overflow_in_the_optimizer_are_not_saved(new_run, capsys):
    overrides = ("optimizer.lr=1e30", "optimizer.weight_decay=1e30", "checkpoint.every=1")
    run = new_run().train(*REGRESSION, *overrides, code=1)
    assert "not finite after step 1" in the_error(capsys)
    assert not run.checkpoints()


def test_a_run_that_stays_broken_rolls_back_and_skips_that_data(new_run):
    overrides = (*REGRESSION, "model._target_=testbed.user_code.Trap", "data.size=400")
    overrides += (f"data.poisoned=[{sample_of_step(10)}]", "data.poison=1000", "checkpoint.every=4")
    run = new_run().train(*overrides, "train.steps=30", "checkpoint.keep=99")
    (rollback,) = run.events("rollback")
    # Step 10 springs the trap, and steps 11 to 20 are the ten that show it.
    assert (rollback["step"], rollback["skipped"]) == (8, [8 * 8, 20 * 8])
    assert None not in run.column("loss")
    progress = json.loads((run.checkpoints()[-1] / "manifest.json").read_text())["progress"]
    assert (progress["samples"], progress["skipped"]) == (42 * 8, [[64, 160]])
    assert run.checkpoints()[2].name == "step_00000009"


def test_a_checkpoint_that_already_holds_the_harm_is_passed_over(new_run):
    overrides = (
        *REGRESSION,
        "model._target_=testbed.user_code.Trap",
        "data.size=800",
        "train.steps=30",
    )
    overrides += (f"data.poisoned=[{sample_of_step(8, 800)}]", "data.poison=1000")
    run = new_run().train(*overrides, "checkpoint.every=4", "strategy=fsdp", ranks=2)
    assert [event["step"] for event in run.events("rollback")] == [8, 4]
    assert (run.path / "checkpoints" / "diverged_step_00000008").is_dir()
    assert None not in run.column("loss")


def sample_of_step(step, size=400):
    return SampleOrder(size, derive_seed(0, "train")).indices(8 * step - 8, 8 * step)[0]


def test_the_loss_scale_halves_on_overflow_and_grows_back():
    scale = LossScale(torch.float16, torch.device("cpu"))
    scale.restore({"value": 8.0, "good_steps": 1998})
    seen = []
    for bad in (False, False, True, False):
        scale.update(torch.tensor(bad))
        seen.append(tuple(scale.state().values()))
    assert seen == [(8, 1999), (16, 0), (8, 0), (8, 1)]
