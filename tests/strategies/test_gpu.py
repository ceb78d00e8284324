"""The CUDA path on one GPU, real or emulated."""

import json
import threading
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from testbed import documents, plain_loop, streams
from testbed.helpers import (
    TINY,
    assert_compiled,
    assert_identical,
    assert_near_curve,
    assert_same_curve,
    on_ranks,
    the_error,
)
from testbed.user_code import REGRESSION

from trainer.checkpoint import staging
from trainer.config.compose import compose
from trainer.distributed import world
from trainer.training.setup.components import build_components
from trainer.training.setup.train_state import build_train_state

pytestmark = pytest.mark.gpu
CUDA = ("train.device=cuda", "train.compile=false")


@pytest.mark.parametrize("model", ["gpt", "llama"])
def test_fp32_on_cuda_gives_the_curve_of_the_cpu(text, new_run, model):
    overrides = (*text, f"model={model}", "train.steps=10", "train.precision=fp32")
    assert_same_curve(new_run().train(*overrides, *CUDA), new_run().train(*overrides), 1e-4)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_the_tuned_path_stays_near_fp32(text, new_run, precision):
    overrides = (*text, "model.width=64", "train.steps=10")
    tuned = new_run().train(*overrides, "train.device=cuda", f"train.precision={precision}")
    assert_near_curve(tuned, new_run().train(*overrides), 5e-2)
    assert json.loads((tuned.path / "environment.json").read_text())["hardware"]["cuda"]
    assert all(0 < mfu < 1 for mfu in tuned.column("mfu"))
    assert_compiled(tuned)


def test_a_deterministic_resume_is_bit_identical(text, new_run):
    overrides = (*text, *CUDA, "train.deterministic=true", "model.dropout=0.1", "train.steps=8")
    resumed = new_run().train(*overrides, "train.stop_at=3").train(*overrides)
    resumed.assert_resumed_at(3)
    assert_identical(resumed, new_run().train(*overrides))


@pytest.mark.parametrize("kind", ["records", "iterable"])
def test_a_stream_resumes_on_cuda_with_the_curve_of_the_cpu(kind, new_run, tmp_path):
    """Both fork a process that holds a CUDA context."""
    shards = streams.write_shards(tmp_path / "data", streams.texts(90))
    records = (*TINY, "data=jsonl", f"data.path={shards}", *streams.SMALL_POOLS)
    linear = ("model._target_=torch.nn.Linear", "model.in_features=1", "model.out_features=1")
    iterable = (
        *linear,
        "data._target_=testbed.iterables.Stateful",
        "task._target_=torch.nn.L1Loss",
    )
    overrides = records if kind == "records" else iterable
    overrides += ("train.global_batch=10", "train.steps=10", "train.precision=fp32")
    run = new_run().train(*overrides, *CUDA, "train.stop_at=4").train(*overrides, *CUDA)
    assert run.column("loss") == pytest.approx(new_run().train(*overrides).column("loss"), abs=1e-4)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_the_fused_kernel_skips_a_step_that_is_not_finite(new_run, optimizer):
    poisoned = ("data.poisoned=[17]", "model.batch_norm=true", "train.steps=10")
    run = new_run().train(*REGRESSION, *CUDA, *poisoned, f"optimizer={optimizer}")
    assert len(run.events("step_skipped")) == 2
    assert all(tensor.isfinite().all() for tensor in run.state().values())


def steps_over_nccl_without_waiting(overrides):
    here = world.init_world("cuda")
    config = compose(overrides)
    built = build_train_state(config, here, build_components(config, here))
    # One rank needs no reduction, so ask for it.
    built.strategy.engine = built.strategy.replicate()
    batches = built.train_loader.batches(0, 70, 7)
    results = [built.strategy.step(next(batches), 1e-2, False) for _ in range(4)]
    torch.cuda.set_sync_debug_mode("error")
    results += [built.strategy.step(replace(b, global_count=None), 1e-2, False) for b in batches]
    torch.cuda.set_sync_debug_mode("default")
    return dist.get_backend(), [result.loss.item() for result in results]


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_step_over_nccl_never_makes_the_host_wait(text, precision):
    overrides = [*text, *CUDA, f"train.precision={precision}", "train.micro_batch=4"]
    ((backend, losses),) = on_ranks(1, steps_over_nccl_without_waiting, overrides)
    assert backend == "nccl"
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("offload", ["false", "true"])
@pytest.mark.parametrize(
    "engine", ["fsdp", "deepspeed strategy.zero=2", "deepspeed strategy.zero=3"]
)
def test_each_engine_trains_and_resumes_on_one_gpu(text, new_run, engine, offload):
    overrides = (*text, "train.steps=6", "eval.every=3")
    layout = (*f"strategy={engine} strategy.offload={offload}".split(), *CUDA)
    run = new_run().train(*overrides, *layout, "train.stop_at=3").train(*overrides, *layout)
    run.assert_resumed_at(3)
    assert_near_curve(run, new_run().train(*overrides), 5e-2)


class PinWatcher:
    """A callback that logs whether the first memory was pinned by the thread that trains."""

    def __init__(self):
        self.held_up = []
        pin = staging._pin

        def watched(*arguments):
            self.held_up.append(threading.current_thread() is threading.main_thread())
            return pin(*arguments)

        staging._pin = watched

    def on_step(self, run):
        if self.held_up:
            run.log(held_up=float(self.held_up[0]))


def test_a_killed_rank_goes_on_from_its_pinned_snapshot(text, new_run, tmp_path):
    overrides = (*text, *CUDA, "train.deterministic=true", "train.steps=60")
    overrides += ("task._target_=testbed.faults.Paced", "task.seconds=0.05")
    fault = ("task.how=kill", "task.at=50", "task.rank=0", f"task.marker={tmp_path}/struck")
    run = new_run().train(*overrides, *fault, f"callbacks.pins._target_={__name__}.PinWatcher")
    assert [event["source"] for event in run.events("resume")] == ["snapshot"]
    assert not any(run.column("held_up"))
    assert_identical(run, new_run().train(*overrides))


@pytest.mark.parametrize("strategy", ["auto", "fsdp"])
def test_what_the_large_recipes_use_stays_near_fp32(text, new_run, strategy):
    overrides = (*text, "model=llama", "model.width=64", "train.steps=6")
    lean = ("train.loss_chunk=16", "train.activation_checkpointing=selective")
    run = new_run().train(*overrides, *lean, "train.device=cuda", f"strategy={strategy}")
    assert_near_curve(run, new_run().train(*overrides), 5e-2)


def test_float8_kernels_stay_near_fp32(text, new_run):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs float8 kernels")
    overrides = (*text, "model=llama", "model.width=64", "model.hidden=128", "train.steps=6")
    run = new_run().train(*overrides, "train.device=cuda", "train.float8=true")
    assert_near_curve(run, new_run().train(*overrides), 0.1)


def test_recomputed_blocks_draw_the_same_dropout_again(text, new_run):
    overrides = (*text, *CUDA, "model.dropout=0.3", "train.precision=fp32", "train.steps=4")
    recomputed = new_run().train(*overrides, "train.activation_checkpointing=true")
    assert_same_curve(recomputed, new_run().train(*overrides))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed"])
def test_a_compilation_that_yields_no_graph_says_so(new_run, strategy):
    model = (
        "model._target_=testbed.user_code.Uncompilable",
        f"strategy={strategy}",
        "train.steps=2",
    )
    run = new_run().train(*REGRESSION, *model, "train.device=cuda")
    assert run.log().count("made no graph") == 1


@pytest.fixture
def without_python_headers(tmp_path, monkeypatch):
    """A C compiler that is not told where Python's headers are."""
    compiler = tmp_path / "cc"
    compiler.write_text(
        '#!/bin/bash\nfor a; do [[ $a = -I* ]] || kept+=("$a"); done\nexec gcc "${kept[@]}"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))


def test_without_pythons_headers_it_says_why_it_cannot_compile(
    text, new_run, without_python_headers, capsys
):
    overrides = (*text, "train.device=cuda", "train.steps=2")
    assert "compiling needs Python.h" in new_run().train(*overrides).log()
    capsys.readouterr()
    new_run().train(*overrides, "train.compile=true", code=2)
    assert "train.compile=true needs Python.h" in the_error(capsys)


@pytest.mark.parametrize("copies", [0.5, 2.5])
def test_a_save_pins_a_copy_of_its_own_only_without_snapshots_and_within_the_budget(
    text, new_run, copies, monkeypatch
):
    overrides = (*text, *CUDA, "model.width=128", "train.steps=3", "checkpoint.every=1")
    plain = new_run().train(*overrides)
    budget = copies * sum(tensor.nbytes for tensor in plain.state().values())
    monkeypatch.setenv("EMULATED_GPU_PIN_LIMIT", str(int(budget)))
    run = new_run().train(*overrides, f"launch.snapshot_gib={budget / 2**30}")
    assert len(run.events("snapshots_off")) == run.log().count("not pinned") == (copies < 1)
    assert "refused to pin" not in run.log()
    assert_same_curve(run, plain, 1e-2)


def test_compiled_recomputation_updates_batch_norm_once(new_run):
    overrides = (*REGRESSION, "model.batch_norm=true", "train.steps=3", "train.precision=fp32")
    lean = ("train.device=cuda", "strategy=fsdp", "train.activation_checkpointing=true")
    run = new_run().train(*overrides, *lean)
    reference = new_run().train(*overrides)
    for name in ("running_mean", "running_var", "num_batches_tracked"):
        both = (one.state()[f"model.layers.1.{name}"] for one in (run, reference))
        torch.testing.assert_close(*both, atol=1e-2, rtol=0)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_nested_optimizer_state_resumes_on_the_gpu(new_run, strategy):
    overrides = (*REGRESSION, "optimizer._target_=testbed.drawn.Remembering", "train.steps=4")
    on_gpu = (*overrides, *CUDA, "train.precision=fp32", f"strategy={strategy}")
    run = new_run().train(*on_gpu, "train.stop_at=2").train(*on_gpu)
    run.assert_resumed_at(2)
    reference = new_run().train(*overrides)
    assert run.column("loss") == pytest.approx(reference.column("loss"), abs=1e-4)


def test_zero_3_offloads_weights_when_its_file_says_so(text, new_run, tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"offload_param": {"device": "cpu"}}}')
    overrides = (*text, "train.steps=4", "eval.every=2", "train.precision=fp32")
    zero = ("strategy=deepspeed", "strategy.zero=3", "strategy.offload=true", *CUDA)
    zero += (f"strategy.config={tmp_path}/ds.json",)
    run = new_run().train(*overrides, *zero, "train.stop_at=2").train(*overrides, *zero)
    run.assert_resumed_at(2)
    assert_same_curve(run, new_run().train(*overrides), 1e-4)


@pytest.mark.parametrize(
    "more",
    [
        pytest.param("train.precision=fp32", marks=pytest.mark.newest_torch),
        "train.activation_checkpointing=selective",
        pytest.param(
            "strategy=fsdp train.activation_checkpointing=true", marks=pytest.mark.newest_torch
        ),
    ],
)
def test_masked_documents_are_as_if_run_one_by_one(more, new_run, tmp_path):
    model = ("model=llama", *TINY, "model.width=32", "model.kv_heads=2")
    overrides, pieces = documents.recipe(tmp_path, "concat", *model)
    run = new_run().train(*overrides, "train.device=cuda", *more.split())
    model, _ = plain_loop.materials(overrides)
    documents.assert_as_one_by_one(run, model, model, pieces, 1e-4 if "fp32" in more else 1e-2)
    assert "fp32" in more or "uncompiled" not in run.log()


def test_records_run_as_rows_where_attention_has_no_kernel_for_flat_ones(new_run, tmp_path):
    overrides, pieces = documents.recipe(tmp_path, "none", "model=gpt", *TINY)
    run = new_run().train(*overrides, *CUDA, "train.precision=fp32")
    model, _ = plain_loop.materials(overrides)
    documents.assert_as_one_by_one(run, model, model, pieces, 1e-4)
