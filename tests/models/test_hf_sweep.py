"""Each architecture trains under each axis as `transformers` does, or is refused by name."""

import random

import pytest
from testbed import sweep
from testbed.helpers import assert_same_curve

ALWAYS = ("qwen3_5", "qwen3_moe", "gpt_oss", "deepseek_v3", "gemma3", "gemma4")
# The plans of these leave out a module that sees only some heads, or cut what cannot be cut.
ODD_PLANS = ("apertus", "gemma3n_text")


@pytest.mark.slow
def test_a_slice_of_the_architectures_is_as_the_manual_says(tmp_path):
    documented = sweep.documented()
    kinds = [*ALWAYS, *ODD_PLANS]
    kinds += random.Random(0).sample(sorted(documented.keys() - kinds), 6)
    results = sweep.run(tmp_path, kinds)
    assert sweep.rows(results) == {kind: documented[kind] for kind in kinds}
    assert "mixes positions outside its attention" in results["qwen3_5", "cp"]
    assert "needs the other heads too" in results["gemma3n_text", "tp"]


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_all_architectures_are_as_the_manual_says(tmp_path):
    results = sweep.run(tmp_path, sweep.architectures())
    assert sweep.rows(results) == sweep.documented()
    assert sweep.summary(results) in sweep.TABLE.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("gemma3_text", "fsdp strategy.pp=2 strategy.schedule=interleaved"),
        ("qwen3_moe", "fsdp strategy.pp=2 strategy.schedule=zero_bubble"),
        ("qwen3_5_text", "deepspeed strategy.pp=2 train.activation_checkpointing=true"),
        ("deepseek_v3", "deepspeed strategy.zero=3"),
    ],
)
def test_other_schedules_and_engines_train_and_evaluate_alike(
    kind, layout, corpus, new_run, tmp_path
):
    folder = sweep.make(tmp_path / "base", kind, vocab_size=256)
    model = ("model=hf", f"model.path={folder}", "model.context=12", "train.global_batch=4")
    data = ("data=text", f"data.path={corpus}", "data.tokenizer=byte", "eval.samples=6")
    recipe = (*model, *data, "train.steps=3", "eval.every=2", "optimizer=sgd")
    split = new_run().train(*recipe, *f"strategy={layout}".split(), ranks=2)
    assert_same_curve(split, new_run().train(*recipe), 1e-4)
