"""What plain PyTorch trains gives its numbers here, or exits 2 with the cause and a remedy."""

import copy
import gc
import json
import os
import random
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from testbed import unusual
from testbed.helpers import PITSTOP, Run, command, the_error

import trainer
from trainer.strategies.blocks import recompute

PLAIN = (
    *(
        "model._target_=testbed.unusual.Net",
        "data._target_=testbed.unusual.data",
        "optimizer.weight_decay=0",
    ),
    *("optimizer.lr=0.05", "schedule.decay=constant", "train.clip=0"),
    *("train.steps=4", "train.global_batch=8"),
)


def plain_loop(model, criterion=F.cross_entropy):
    """The four losses, and then the validation loss."""
    inputs, targets = unusual.Samples().tensors
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0)
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        (loss := criterion(model(inputs), targets)).backward()
        optimizer.step()
        losses.append(loss.item())
    return [*losses, criterion(model.eval()(inputs), targets).item()]


def curve(run):
    return pytest.approx([*run.column("loss"), run.column("val_loss")[-1]], abs=1e-5)


@pytest.mark.parametrize(
    ("model", "overrides", "ranks"),
    [
        ("Growing", "strategy=ddp", 1),
        ("Momentum", "strategy=ddp", 2),
        ("Momentum", "strategy=deepspeed strategy.zero=2", 2),
        ("Forces", "train.activation_checkpointing=true", 1),
        ("CallingForward", "strategy=fsdp", 2),
        ("Spectral", "train.activation_checkpointing=true", 1),
        ("Spectral", "train.activation_checkpointing=selective", 1),
    ],
)
def test_it_gives_the_plain_loops_numbers_across_a_resume(new_run, model, overrides, ranks):
    words = (*PLAIN, f"model._target_=testbed.unusual.{model}", *overrides.split())
    run = new_run().train(*words, "train.stop_at=2", ranks=ranks).train(*words, ranks=ranks)
    run.assert_resumed_at(2)
    assert plain_loop(getattr(unusual, model)()) == curve(run)


def test_a_loss_that_couples_samples_is_right_on_a_whole_batch(new_run):
    run = new_run().train(*PLAIN, "task._target_=testbed.unusual.contrastive")
    assert plain_loop(unusual.Net(), lambda *both: unusual.contrastive(*both) / 8) == curve(run)


@pytest.mark.parametrize(
    ("overrides", "ranks", "message"),
    [
        (
            "model._target_=testbed.unusual.Momentum strategy=fsdp",
            2,
            "changes the parameter slow.weight",
        ),
        (
            "model._target_=testbed.unusual.Momentum strategy=deepspeed strategy.zero=3",
            2,
            "slow.weight",
        ),
        (
            "model._target_=testbed.unusual.Clamping strategy=deepspeed strategy.zero=1",
            1,
            "head.bias",
        ),
        ("model._target_=testbed.unusual.Growing train.norm_batch=4", 2, "the buffer table"),
        ("model._target_=testbed.unusual.Centring", 2, "train.norm_batch=4 or less"),
        *(
            (
                f"model._target_=testbed.unusual.{model} task._target_=testbed.unusual.Detecting",
                1,
                message,
            )
            for model, message in {
                "Detector": "is a mean",
                "Noisy": "is a mean",
                "Huge": "is a mean",
                "Locked": "task.reduction=sum or task.reduction=mean",
            }.items()
        ),
        ("model._target_=testbed.unusual.Quantised", 1, "disagree about head.weight.absmax"),
        ("model._target_=testbed.unusual.renamed", 1, "disagree about head."),
        pytest.param(
            "model._target_=testbed.unusual.lit", 1, "is a LightningModule", marks=pytest.mark.slow
        ),
        (
            "model._target_=testbed.unusual.Skipping strategy=fsdp train.micro_batch=1",
            2,
            "the same blocks",
        ),
        (
            "model._target_=testbed.unusual.Averaging task._target_=testbed.unusual.as_given",
            1,
            "is a mean",
        ),
        ("task._target_=testbed.unusual.contrastive train.micro_batch=4", 1, "couples the samples"),
        ("task._target_=testbed.unusual.contrastive", 2, "couples the samples"),
        (
            "model._target_=testbed.unusual.Square data.shape=[4] "
            "task._target_=torch.nn.CrossEntropyLoss",
            1,
            "cannot tell which axis",
        ),
        ("model._target_=testbed.unusual.Planes data.shape=[2,4]", 1, "needs the classes last"),
        (
            "optimizer._target_=testbed.unusual.Hoarding ~optimizer.weight_decay",
            1,
            "cannot find it",
        ),
    ],
)
def test_what_cannot_be_right_is_refused_before_a_step(new_run, capsys, overrides, ranks, message):
    run = new_run().train(*PLAIN, *overrides.split(), ranks=ranks, code=2)
    assert message in the_error(capsys)
    assert not run.rows()


def test_a_loss_that_cannot_be_tried_trains_once_it_is_declared(new_run):
    code = ("model._target_=testbed.unusual.Locked", "task._target_=testbed.unusual.Detecting")
    run = new_run().train(*PLAIN, *code, "task.reduction=mean", "eval.every=0", ranks=2)
    assert run.column("loss") == pytest.approx(plain_loop(unusual.Net())[:4], abs=1e-5)


def test_sizing_never_runs_a_tasks_frozen_model_on_its_made_up_samples(tmp_path):
    task = unusual.Distilling()
    overrides = ("train.steps=1", "train.global_batch=8", f"run.dir={tmp_path}/run")
    trainer.train(*overrides, model=unusual.Net, data=unusual.data(), task=task)
    assert max(task.real_batches) == 8


def test_torchs_loss_finds_a_decoders_classes_where_sizes_coincide(corpus, new_run):
    overrides = (f"data.path={corpus}", "model.context=256", "model.layers=1", "model.width=8")
    overrides += ("train.steps=1", "train.global_batch=2", "eval.every=0")
    named = new_run().train(*overrides, "task._target_=torch.nn.CrossEntropyLoss")
    assert named.column("loss") == pytest.approx(new_run().train(*overrides).column("loss"))


def test_the_trial_of_the_loss_leaves_the_weights_alone(new_run):
    run = new_run().train(*PLAIN, "model._target_=testbed.unusual.Merging", "eval.every=0")
    assert run.column("loss") == pytest.approx(plain_loop(unusual.Merging())[:4], abs=1e-5)


def test_collate_is_never_tried_with_one_sample(new_run):
    assert plain_loop(unusual.Net())[:4] == pytest.approx(
        new_run().train(*PLAIN, "data._target_=testbed.unusual.InPairs").column("loss"), abs=1e-5
    )


def test_a_setting_that_needs_new_state_is_refused_at_a_resume(new_run, capsys):
    run = new_run().train(*PLAIN, "train.stop_at=2")
    before = run.fingerprint()
    capsys.readouterr()
    run.train(*PLAIN, "optimizer.amsgrad=true", code=2)
    assert "another optimizer.amsgrad" in the_error(capsys)
    assert run.fingerprint() == before
    assert run.train(*PLAIN, "optimizer.betas=[0.8,0.9]").step == 4


@pytest.mark.parametrize(
    ("settings", "overrides"),
    [
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}}, ""),
        ({"optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": 1e-8}}}, ""),
        (
            {
                "zero_optimization": {
                    f"offload_{x}": {"device": "cpu"} for x in ("optimizer", "param")
                }
            },
            "strategy.zero=3 strategy.offload=true",
        ),
    ],
)
def test_a_usual_deepspeed_file_trains(new_run, tmp_path, settings, overrides):
    (tmp_path / "ds.json").write_text(json.dumps(settings))
    words = (
        *PLAIN,
        "strategy=deepspeed",
        f"strategy.config={tmp_path}/ds.json",
        *overrides.split(),
    )
    run = new_run().train(*words, "train.stop_at=2", ranks=2).train(*words, ranks=2)
    run.assert_resumed_at(2)
    assert plain_loop(unusual.Net()) == curve(run)


@pytest.mark.slow
def test_parity_and_eval_end_on_a_hang(tmp_path):
    run = Run(tmp_path / "run").train(*PLAIN, "eval.every=0", "train.micro_batch=1")
    hanging = ("model._target_=testbed.unusual.Sleeping", "launch.hang_timeout=1")
    trusted = ("data._target_=testbed.unusual.data",)
    for line in (
        ("parity", *PLAIN, *hanging, "model.in_training=true"),
        ("eval", run.path, *hanging, *trusted, "model.in_training=false"),
    ):
        assert (
            "has hung for"
            in command(PITSTOP, *line, "train.device=cpu", cwd=tmp_path, code=1).stderr
        )


def train_from_python(folder):
    def process():
        return (
            *(random.getstate(), torch.get_rng_state().tolist(), torch.get_num_threads()),
            *(torch.are_deterministic_algorithms_enabled(), dict(os.environ), list(sys.path)),
            dist.is_initialized(),
        )

    overrides = (*PLAIN[2:], "wandb.mode=disabled", "train.device=cpu", "train.deterministic=true")
    overrides = [word for word in overrides if "_target_" not in word]
    model = unusual.Net()
    data = unusual.data()
    before = process()
    alive = weakref.ref(model.head.weight)
    trainer.train(*overrides, f"run.dir={folder}", model=model, data=data)
    assert process() == before
    del model
    gc.collect()
    assert alive() is None
    with pytest.raises(trainer.InputError, match=r"launch\.nproc=2 needs"):
        trainer.train(*overrides, "launch.nproc=2", model=unusual.Net, data=data)
    assert trainer.train(*overrides, f"run.dir={folder}2", model=unusual.Net, data=data).step == 4


@pytest.mark.slow
def test_a_call_from_python_leaves_its_process_as_it_was(tmp_path):
    script = "import torch._dynamo, training.test_right_or_refused as t; t.train_from_python('run')"
    command(sys.executable, "-c", script, cwd=tmp_path)


def test_a_deep_copy_of_a_model_with_recomputed_blocks_uses_its_own_weights():
    model = unusual.Net()
    inputs = torch.ones(2, 8)
    recompute(list(model.blocks), selective=False)
    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(model.blocks[0].weight)
    assert torch.equal(twin(inputs), unusual.Net()(inputs))
