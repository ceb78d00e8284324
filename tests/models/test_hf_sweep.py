"""Each architecture trains under each axis as `transformers` does, or is refused by name."""

import random

import pytest
from testbed import sweep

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
