"""Which kernel an emulated H100's attention runs on."""

import sys

import pytest
import torch
from testbed import documents, plain_loop
from testbed.helpers import ROOT, TINY, assert_near_curve

pytestmark = pytest.mark.emulated
CUDA = ("train.device=cuda", "train.compile=false")
COUNTED = (*CUDA, "callbacks.kernels._target_=strategies.test_attention_kernels.Counting")


class Counting:
    """A callback that logs how often each kernel has run, and for how many shapes cuDNN has."""

    def on_step(self, run):
        from testbed.emulated_gpu import attention

        counts = {
            name: attention.calls[name] for name in ("cudnn", "flash", "flash_varlen", "flash_3")
        }
        run.log(plans=len(attention.cudnn_plans), **counts)


class WithFlashAttention3:
    def __init__(self):
        sys.path.append(str(ROOT / "tests" / "testbed" / "flash_attention_3"))

    def on_step(self, run):
        pass


def last(run, *keys):
    return [run.column(key)[-1] for key in keys]


@pytest.mark.parametrize(("layout", "ranks"), [("ddp", 1), ("fsdp strategy.cp=2", 2)])
def test_fixed_shapes_run_on_cudnn_with_one_plan(text, new_run, layout, ranks):
    recipe = (*text, "model.width=32", "model.context=11", "train.steps=4", "eval.every=0")
    run = new_run().train(*recipe, *COUNTED, *f"strategy={layout}".split(), ranks=ranks)
    assert "attention runs on cuDNN" in run.log()
    assert last(run, "cudnn", "plans", "flash", "flash_varlen") == [2 * 4, 1, 0, 0]
    assert run.column("loss") == pytest.approx(new_run().train(*recipe).column("loss"), abs=2e-2)


def test_sampling_builds_no_plans_and_training_goes_on_with_cudnn(text, new_run):
    recipe = (*text, "model.width=32", "train.steps=3", "eval.every=1", "eval.samples=7")
    run = new_run().train(*recipe, *COUNTED, "eval.prompts=[box]", "eval.new_tokens=6")
    cudnn, plans, flash = last(run, "cudnn", "plans", "flash")
    assert (cudnn, plans) == (2 * (3 + 2), 1)
    assert flash > 0


def shrinking():
    """A user's data whose batches are padded to their own longest sample."""
    data = [(torch.arange(4 + n % 9), torch.arange(4 + n % 9)) for n in range(64)]
    return {"train": data, "val": data[:4]}


def test_a_users_batches_of_varying_width_give_cudnn_up(new_run):
    data = ("data._target_=strategies.test_attention_kernels.shrinking", "train.global_batch=1")
    recipe = (*TINY, "model.width=32", "model.vocab_size=16", *data, "train.steps=12")
    run = new_run().train(*recipe, *COUNTED)
    assert last(run, "plans") <= [1]
    assert run.log().count("differ in shape, so attention runs on FlashAttention-2") == 1
    assert_near_curve(run, new_run().train(*recipe), 2e-2)


@pytest.mark.parametrize("version", [2, 3])
def test_flat_sequences_run_on_the_newest_flash_attention_installed(new_run, tmp_path, version):
    overrides, pieces = documents.recipe(tmp_path, "concat", "model=llama", *TINY, "model.width=32")
    installed = ["callbacks.fa3._target_=strategies.test_attention_kernels.WithFlashAttention3"]
    run = new_run().train(*overrides, *COUNTED, *installed * (version == 3))
    assert f"attention runs on FlashAttention-{version}" in run.log()
    cudnn, varlen, third = last(run, "cudnn", "flash_varlen", "flash_3")
    assert (cudnn, varlen > 0, third) == (0, True, varlen * (version == 3))
    model, _ = plain_loop.materials(overrides)
    documents.assert_as_one_by_one(run, model, model, pieces, 1e-2)
