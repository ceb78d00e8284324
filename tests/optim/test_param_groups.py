"""Parameter groups reach the optimizer, or are refused by name."""

import pytest
import torch
from testbed.helpers import the_error
from testbed.hooks import MODEL
from testbed.user_code import REGRESSION

from trainer.config.compose import compose, merge_config, training_config
from trainer.config.frozen import freeze
from trainer.optim.average import WeightAverage
from trainer.strategies.state import StateMapper

LLAMA = (*MODEL, "data._target_=testbed.user_code.ragged", "train.steps=4", "optimizer.eps=1e-4")


def group(name, match, *settings):
    return [f"param_groups.{name}.{setting}" for setting in (f"match={match}", *settings)]


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (group("x", "layer.0.weight", "lr_scale=2"), "did you mean layers.0.weight?"),
        (group("x", "[*.bias, nothing*]", "frozen=true"), "nothing* matches no parameter"),
        (["param_groups.x.lr_scale=2"], "param_groups.x.match is not set"),
        (group("x", "*", "lr=2"), "unknown key param_groups.x.lr;"),
        (group("x", "*", "lr_scale=-1"), "must be at least 0"),
        (group("x", "*", "frozen=true"), "no trainable parameters"),
        (group("x", "*", "lr_scale=2") + group("y", "*.bias", "lr_scale=3"), "both match"),
        (group("x", "*.bias", "optimizer.momentum=1"), "unknown key param_groups.x.optimizer.mom"),
        (
            [*group("x", "*.bias", "lr_scale=2"), "optimizer._target_=testbed.drawn.by_shape"],
            "takes no parameter groups",
        ),
        (
            [*group("x", "*.weight", "optimizer._target_=torch.optim.Adafactor"), "strategy=fsdp"],
            "param_groups.x.optimizer._target_=torch.optim.Adafactor looks at whole matrices",
        ),
        (
            group("x", "*.bias", "optimizer._target_=torch.optim.SparseAdam"),
            "param_groups.x.optimizer._target_=torch.optim.SparseAdam needs",
        ),
        (["train.blocks=Linaer"], "did you mean Linear?"),
        (["train.ema=0.9", "optimizer._target_=schedulefree.AdamWScheduleFree"], "by itself"),
    ],
)
def test_a_group_that_cannot_hold_is_refused(overrides, said, new_run, capsys):
    run = new_run().train(*REGRESSION, *overrides, code=2)
    assert said in the_error(capsys)
    assert not run.path.exists()


def test_a_tied_weight_matches_by_any_name_and_can_be_thawed_later(new_run, capsys):
    frozen = (*LLAMA, *group("table", "head.weight", "frozen=true"), "train.stop_at=2")
    runs = [new_run().train(*frozen) for _ in range(2)]
    assert "optimizer.embed.tokens.weight.exp_avg" not in runs[0].state()
    runs[1].train(*LLAMA, "strategy=deepspeed", code=2)
    assert "embed.tokens.weight has not been trained before" in the_error(capsys)
    runs[1].train(
        *LLAMA, "strategy=deepspeed", *group("table", "head.weight", "lr_scale=1"), ranks=2
    )
    runs[0].train(*LLAMA, "train.stop_at=3").train(*LLAMA, "strategy=deepspeed", code=2)
    assert "embed.tokens.weight was frozen or unused for some steps" in the_error(capsys)
    assert runs[0].train(*LLAMA).state()["optimizer.embed.tokens.weight.step"] == 2
    assert runs[1].column("loss") == pytest.approx(runs[0].column("loss"), abs=1e-5)


def test_a_resume_keeps_the_optimizer_whose_state_it_has(new_run, capsys):
    own = group("x", "*.bias", "optimizer._target_=torch.optim.SGD")
    new_run().train(*REGRESSION, *own, "train.stop_at=1").train(*REGRESSION, code=2)
    assert "param_groups.x.optimizer._target_ was torch.optim.SGD" in the_error(capsys)


def test_a_resume_refuses_groups_that_need_state_which_it_lacks(new_run, capsys):
    own = (*REGRESSION, *group("x", "*.bias", "optimizer._target_=torch.optim.Adam"))
    run = new_run().train(*own, "train.stop_at=1")
    run.train(*own, "param_groups.x.optimizer.amsgrad=true", code=2)
    assert "another param_groups.x.optimizer.amsgrad" in the_error(capsys)
    counting = (*REGRESSION, "optimizer._target_=schedulefree.AdamWScheduleFree")
    run = new_run().train(*counting, "train.stop_at=1")
    run.train(*counting, *group("x", "*.bias", "lr_scale=1"), code=2)
    assert "keeps counters in each group" in the_error(capsys)


def test_a_groups_optimizer_survives_being_frozen_into_a_job():
    own = group("x", "[*.bias, 'a[0-3]']", "optimizer._target_=torch.optim.SGD")
    config, lines = freeze(merge_config([*REGRESSION, *own]), training_config)
    assert config.param_groups.entries["x"].match == ["*.bias", "a[0-3]"]
    assert compose([], frozen=list(lines.values())) == config


def test_the_average_is_one_more_copy_of_the_trainable_shards():
    model = torch.nn.Linear(5, 3)
    average = WeightAverage(0.9, StateMapper.of_whole(model, None).weights, {"weight"})
    held = [view for shards in average.shards.values() for view in shards.values()]
    assert sum(view.untyped_storage().nbytes() for view in held) == model.weight.nbytes
