"""Hugging Face models under their own plans on two GPUs, real or emulated."""

import numpy as np
import pytest
from testbed.helpers import assert_same_curve

pytestmark = [pytest.mark.gpu(count=2), pytest.mark.newest_torch]


@pytest.mark.parametrize(
    ("kind", "model", "layout"),
    [
        ("gpt_oss", "model.lora_rank=2 model.quantize=nf4", "strategy.ep=2"),
        ("deepseek_v3", "", "strategy.pp=2"),
    ],
)
def test_two_gpus_give_the_curve_of_a_cpu(kind, model, layout, new_run, tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("bitsandbytes")
    from testbed import sweep

    folder = sweep.make(tmp_path / "base", kind, hidden_size=64, intermediate_size=64)
    np.save(tmp_path / "tokens.npy", np.random.default_rng(0).integers(3, 60, 400))
    data = f"data=tokens data.path={tmp_path}/tokens.npy data.vocab_size=60 eval.every=0"
    train = "train.steps=2 train.global_batch=4 train.compile=false train.precision=fp32"
    overrides = f"model=hf model.path={folder} model.context=12 {model} {data} {train}".split()
    on_gpus = ("train.device=cuda", "callbacks.nf4._target_=testbed.emulated_gpu.nf4.Kernel")
    split = new_run().train(*overrides, *on_gpus, "strategy=fsdp", layout, ranks=2)
    assert_same_curve(split, new_run().train(*overrides), 1e-4, evaluated=False)
