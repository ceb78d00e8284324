"""Batch norm takes the same groups of samples on every layout, as a plain loop would."""

import pytest
from testbed.helpers import the_error
from testbed.normed import RECIPE, against_the_next, assert_as_plain_pytorch
from testbed.user_code import REGRESSION

RECOMPUTED = "train.activation_checkpointing=true"


@pytest.mark.parametrize(
    ("ranks", "norm_batch", "layout"),
    [
        pytest.param(2, 4, "strategy=ddp", id="a group a pass, and a filler"),
        pytest.param(3, 9, "strategy=deepspeed strategy.zero=3", id="shared, with an idle member"),
        pytest.param(
            3, 6, f"strategy=fsdp train.micro_batch=6 {RECOMPUTED}", id="a rank left over"
        ),
        pytest.param(2, 4, f"strategy=fsdp strategy.pp=2 {RECOMPUTED}", id="padded"),
        pytest.param(4, 3, "train.micro_batch=2", id="two teams", marks=pytest.mark.slow),
        pytest.param(
            4, 8, "strategy=deepspeed strategy.pp=2", id="padded and shared", marks=pytest.mark.slow
        ),
    ],
)
def test_a_layout_gives_plain_pytorchs_loss_and_running_statistics(
    new_run, ranks, norm_batch, layout
):
    run = new_run().train(*RECIPE, f"train.norm_batch={norm_batch}", *layout.split(), ranks=ranks)
    assert_as_plain_pytorch(run, norm_batch)


def test_by_default_the_whole_batch_is_normalised_together(new_run):
    assert_as_plain_pytorch(new_run().train(*RECIPE, ranks=2), 11)


def test_a_run_that_shrinks_keeps_the_groups_of_its_first_start(new_run):
    run = new_run().train(*RECIPE, "train.micro_batch=3", "train.stop_at=2", ranks=2)
    assert run.config()["train"]["norm_batch"] == 6
    run.train(*RECIPE, "train.micro_batch=3").assert_resumed_at(2)
    assert_as_plain_pytorch(run, 6)


def test_a_loss_over_the_whole_batch_gets_shared_groups_in_their_order(new_run):
    task = ("task._target_=testbed.normed.against_the_next", "task.whole_batch=true")
    run = new_run().train(*RECIPE, *task, "train.micro_batch=3", ranks=2)
    assert_as_plain_pytorch(run, 6, loss=against_the_next)


def test_groups_that_the_given_micro_batch_cannot_hold_are_refused(new_run, capsys):
    new_run().train(*RECIPE, "train.micro_batch=3", "train.norm_batch=8", ranks=2, code=2)
    assert "set train.micro_batch=4, or train.norm_batch=6" in the_error(capsys)


def test_a_batch_norm_that_only_some_batches_reach_is_not_shared(new_run):
    code = ("model._target_=testbed.normed.Optional", "data._target_=testbed.normed.Sometimes")
    split = new_run().train(*RECIPE, *code, ranks=2)
    whole = new_run().train(*RECIPE, *code, "train.norm_batch=6")
    assert split.column("loss") == pytest.approx(whole.column("loss"), abs=1e-5)


def test_no_stage_is_left_with_a_group_of_one_sample(new_run):
    stages = ("train.global_batch=8", "train.stages=[{step: 2, global_batch: 5}]")
    run = new_run().train(
        *REGRESSION, "model.batch_norm=true", *stages, "train.micro_batch=4", "train.steps=2"
    )
    assert run.config()["train"]["norm_batch"] == 3
