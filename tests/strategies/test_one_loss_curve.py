"""Ranks and micro-batches change speed and memory, never the result."""

import pytest
import torch
import torch.nn.functional as F
from testbed.helpers import (
    TINY,
    Run,
    assert_compiled,
    assert_identical,
    assert_near_curve,
    assert_same_curve,
)
from testbed.user_code import REGRESSION

from trainer.config.compose import compose
from trainer.data import DataInfo, LoadContext
from trainer.data.batching.order import SampleOrder
from trainer.data.formats.text import load
from trainer.models.initial import materialise
from trainer.training.setup import components
from trainer.utils.seeds import derive_seed

# 7 samples divide over neither 2 nor 3 ranks, and the clip is below most norms.
RAGGED = (*TINY, "data._target_=testbed.user_code.ragged", "train.global_batch=7", "train.clip=0.5")
LONG = ("train.steps=50", "eval.every=25")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("reference")).train(*RAGGED, *LONG)
    assert len(run.rows()) == 50
    assert sum(norm > 0.5 for norm in run.column("grad_norm")) > 25
    return run


@pytest.mark.parametrize(("ranks", "micro"), [(1, 1), (1, 3), (2, 1), (2, 7), (3, 1), (3, 2)])
def test_any_split_of_a_ragged_batch_gives_the_same_curve(reference, new_run, ranks, micro):
    run = new_run().train(*RAGGED, *LONG, f"train.micro_batch={micro}", ranks=ranks)
    assert_same_curve(run, reference)
    assert set(run.column("world_size")) == {ranks}


def test_the_curve_is_that_of_a_hand_written_loop(text, new_run):
    overrides = [*text, "train.steps=12", "schedule.decay=constant", "optimizer.weight_decay=0.1"]
    run = new_run().train(*overrides, "train.micro_batch=2", ranks=2)
    config = compose(overrides)
    data = load(config.data, LoadContext(config.context))
    model = components.build_model(config.model, DataInfo("", data.info.vocab_size), seed=0)
    materialise(model, 0, torch.device("cpu"))
    matrices = [p for p in model.parameters() if p.ndim == 2]
    vectors = [p for p in model.parameters() if p.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    order = SampleOrder(len(data.train), derive_seed(0, "train"))
    for step, row in enumerate(run.rows()):
        inputs, targets = data.train.batch(order.indices(7 * step, 7 * step + 7), 0, 0)
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert (row["loss"], row["grad_norm"]) == pytest.approx(
            (loss.item(), norm.item()), abs=1e-5
        )
    assert step == 11


def test_more_ranks_than_samples(text, new_run):
    overrides = (*text, "model=llama", "model.kv_heads=2", "train.global_batch=2", "train.steps=10")
    assert_same_curve(new_run().train(*overrides, ranks=3), new_run().train(*overrides))


def test_augmented_images_are_the_same_on_any_ranks_and_loader_workers(images, new_run):
    overrides = (*images, "model=cnn", "data.augment=true", "train.steps=10")
    split = new_run().train(*overrides, "loader.workers=2", ranks=3)
    assert_same_curve(split, new_run().train(*overrides))
    assert split.column("val_count") == [23]
    assert split.column("loss") != new_run().train(*overrides, "data.augment=false").column("loss")


def test_a_users_random_samples_are_the_same_on_any_ranks(new_run):
    overrides = (*REGRESSION, "train.steps=10")
    assert_same_curve(new_run().train(*overrides, ranks=3), new_run().train(*overrides))


def test_the_seed_decides(text, new_run):
    first = new_run().train(*text, "train.steps=3")
    assert_identical(new_run().train(*text, "train.steps=3"), first)
    assert new_run().train(*text, "train.steps=3", "train.seed=1").column("loss") != first.column(
        "loss"
    )


def test_activation_checkpointing_changes_nothing_even_with_dropout(text, new_run):
    overrides = (*text, "train.steps=5", "model.dropout=0.2")
    recomputed = new_run().train(*overrides, "train.activation_checkpointing=true", ranks=2)
    assert_identical(recomputed, new_run().train(*overrides, ranks=2))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_stays_near_fp32(text, new_run, precision):
    exact = new_run().train(*text, "train.steps=10")
    mixed = new_run().train(*text, "train.steps=10", f"train.precision={precision}", ranks=2)
    assert_near_curve(mixed, exact, tolerance=2e-2)
    assert mixed.column("loss") != exact.column("loss")
    assert {tensor.dtype for tensor in mixed.state().values()} == {torch.float32}


@pytest.mark.slow
def test_compiled_blocks_give_the_same_curve(text, new_run):
    compiled = new_run().train(*text, "train.steps=5", "train.compile=true", ranks=2)
    eager = new_run().train(*text, "train.steps=5")
    assert_compiled(compiled)
    assert_same_curve(compiled, eager)
    assert compiled.state().keys() == eager.state().keys()
