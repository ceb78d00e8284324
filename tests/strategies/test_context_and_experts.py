"""Context parallelism, experts and Muon keep one loss curve, alone and together."""

import functools
import sys

import pytest
import torch
from testbed import documents, plain_loop
from testbed.faults import kill_after
from testbed.helpers import (
    TINY,
    Run,
    assert_compiled,
    assert_identical,
    assert_near_curve,
    assert_same_curve,
    command,
    the_error,
)

from launch import cli

# 7 samples with unequal numbers of targets, accumulation, and an active clip.
BASE = (
    *TINY,
    "model=llama",
    "model.kv_heads=2",
    "data._target_=testbed.user_code.ragged",
    *("train.global_batch=7", "train.micro_batch=3", "train.clip=0.25", "train.steps=6"),
    *("optimizer.weight_decay=0.1", "eval.every=3"),
)
MOE = "model.experts=6 model.hidden=12"
MUON = "optimizer=muon"
QWEN = "model.head_size=6 model.qk_norm=true"
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def layout(settings):
    """`fsdp cp=2` as overrides. Words with a dot are overrides already."""
    engine, *keys = settings.split()
    return [f"strategy={engine}", *(key if "." in key else f"strategy.{key}" for key in keys)]


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return functools.cache(lambda *args: Run(tmp_path_factory.mktemp("one")).train(*args))


def assert_same_run(run, reference):
    assert_same_curve(run, reference)
    for key in ("expert_load_max", "expert_load_min"):
        assert [r[key] for r in run.rows(key)] == [r[key] for r in reference.rows(key)]
    torch.testing.assert_close(run.state(), reference.state(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("features", "ranks", "settings"),
    [
        # There are fewer key/value heads than ranks, and the tokens do not divide among those.
        ("model.heads=8 model.kv_heads=2 data.length=11", 4, "fsdp cp=4"),
        (f"{MOE} {MUON}", 3, "fsdp ep=3 train.activation_checkpointing=true"),
        (f"{MOE} {MUON}", 2, "ddp"),
        (MOE, 2, "deepspeed zero=3"),
        (f"{MOE} {MUON} model.tie=false", 4, "fsdp replicas=2 ep=2 keep_gathered=true"),
        slow(f"{MUON} {QWEN} model.tie=false", 4, "fsdp replicas=2 tp=2"),
        slow(QWEN, 2, "deepspeed tp=2"),
        slow(f"{MOE} {MUON}", 8, "fsdp pp=2 tp=2 cp=2 ep=2"),
        slow(f"{MOE} {MUON}", 4, "fsdp cp=2 ep=2 train.activation_checkpointing=selective"),
        slow(
            "task._target_=testbed.faults.Paced data.length=11 "
            "model.heads=3 model.kv_heads=1 model.width=18 model.experts=3",
            3,
            "fsdp cp=3",
        ),
        slow(MUON, 3, "fsdp offload=true"),
        slow(f"{MOE} {MUON}", 4, "fsdp"),
        slow(f"{MOE} {MUON}", 4, "fsdp replicas=2 ep=2"),
        slow(f"{MOE} {MUON}", 4, "fsdp tp=2 ep=2"),
        slow(f"{MOE} {MUON}", 4, "fsdp pp=2 schedule=zero_bubble cp=2 ep=2 model.layers=4"),
        slow(f"{MOE} model.active_experts=1", 2, "fsdp pp=2"),
        slow(MOE, 2, "deepspeed zero=2"),
        slow(MOE, 4, "deepspeed pp=2 tp=2"),
        pytest.param(
            "model=gpt ~model.kv_heads", 4, "fsdp cp=2 train.compile=true", marks=pytest.mark.soak
        ),
    ],
)
def test_a_layout_matches_one_process(new_run, one_process, features, ranks, settings):
    overrides = (*BASE, *features.split(), *(w for w in settings.split() if "model." in w))
    run = new_run().train(*overrides, *layout(settings), ranks=ranks)
    assert_same_run(run, one_process(*overrides))


@pytest.mark.parametrize(
    ("packing", "settings"), [("concat", "fsdp cp=2"), slow("none", "fsdp cp=2 pp=2")]
)
def test_documents_stay_apart_across_stretches(new_run, tmp_path, packing, settings):
    overrides, pieces = documents.recipe(
        tmp_path, packing, "model=llama", *TINY, "model.kv_heads=1"
    )
    run = new_run().train(*overrides, *layout(settings), ranks=2 ** settings.count("="))
    model, _ = plain_loop.materials(overrides)
    documents.assert_as_one_by_one(run, model, model, pieces)


def test_the_load_does_not_depend_on_how_records_are_padded(new_run, tmp_path):
    overrides, _ = documents.recipe(tmp_path, "none", "model=llama", *TINY, *MOE.split())
    split = new_run().train(*overrides, *layout("fsdp cp=2 ep=2"), "train.micro_batch=2", ranks=2)
    assert_same_run(split, new_run().train(*overrides))


@pytest.mark.parametrize("compiled", [False, slow(True)])
def test_a_rank_whose_experts_get_no_token_trains_on(new_run, one_process, compiled):
    overrides = (*BASE, "model.experts=4", "model.active_experts=1", "train.global_batch=1")
    overrides += ("data._target_=testbed.user_code.one_token", "model.balance_rate=0")
    # Only in bf16 does Inductor get the whole block.
    whole = ("train.compile=true", "train.precision=bf16") if compiled else ()
    run = new_run().train(*overrides, *layout("fsdp ep=2"), *whole, ranks=2)
    assert set(run.column("expert_load_max")) == {4}
    assert set(run.column("val_count")) == {17 * 12}  # Its labels are not taken for unshifted ones.
    if compiled:
        assert_compiled(run)
        assert_near_curve(run, one_process(*overrides), 5e-2)
    else:
        assert_same_run(run, one_process(*overrides))


@pytest.mark.slow
def test_a_checkpoint_goes_from_layout_to_layout_and_is_exported_and_sampled(text, new_run, capsys):
    overrides = (*text, "model=llama", *MOE.split(), MUON, "train.steps=8", "eval.every=2")
    run = new_run()
    relay = ["ddp", "fsdp cp=2", "fsdp ep=2", "ddp"]
    for leg, settings in enumerate(relay, start=1):
        run.train(*overrides, *layout(settings), f"train.stop_at={2 * leg}", ranks=2)
    run.assert_resumed_at(2, 4, 6)
    assert_same_run(run, new_run().train(*overrides))
    assert cli.main(["export", str(run.path)]) == 0
    assert cli.main(["sample", str(run.path), "--prompt=box", "--tokens=3"]) == 0
    assert cli.main(["train", f"run.dir={run.path}", "train.stop_at=null", "train.steps=9"]) == 0


@pytest.mark.slow
def test_a_killed_rank_comes_back_from_a_snapshot(text, new_run, tmp_path):
    overrides = (
        *text,
        "model=llama",
        *MOE.split(),
        MUON,
        *layout("fsdp cp=2 ep=2"),
        "train.steps=16",
    )
    pace = ("callbacks.pace._target_=testbed.faults.Dawdling", *kill_after(14, tmp_path)[1:])
    run = new_run().train(*overrides, *pace, ranks=2)
    assert [event["source"] for event in run.events("resume")] == ["snapshot"]
    assert_identical(run, new_run().train(*overrides, ranks=2))


def test_auto_splits_the_context_of_a_lone_sample(new_run, one_process):
    # A short sample is cheaper to compute on one rank than to exchange.
    long = ("model.context=2048", "data.length=2048", "train.steps=3")
    overrides = (*BASE, *long, "train.global_batch=1")
    run = new_run().train(*overrides, "strategy=auto", "strategy.tp=1", "strategy.pp=1", ranks=2)
    assert "strategy.cp=2" in run.events("plan")[0]["overrides"]
    assert_same_run(run, one_process(*overrides))


@pytest.mark.slow
def test_parity_compares_all_three_together(text, tmp_path):
    overrides = (*text, "model=llama", *MOE.split(), MUON, *layout("fsdp cp=2 ep=2"))
    parity = (sys.executable, "-m", "launch", "parity")
    done = command(*parity, *overrides, "launch.nproc=2", cwd=tmp_path)
    assert "they match within 1e-05" in done.stdout


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize(
    ("precision", "settings"),
    [
        ("fp32", "fsdp cp=2 ep=2"),
        ("bf16", "fsdp cp=2 ep=2 train.activation_checkpointing=selective"),
        pytest.param("bf16", "ddp", marks=pytest.mark.newest_torch),
    ],
)
def test_two_gpus_match_one_cpu(new_run, one_process, precision, settings):
    overrides = (*BASE, "model.width=32", "model.experts=4", "model.hidden=16", MUON)
    overrides += ("model.tie=false",)
    on_gpus = ("train.device=cuda", f"train.precision={precision}", *layout(settings))
    eager = ["train.compile=false"] * (precision == "fp32")
    run = new_run().train(*overrides, *on_gpus, *eager, ranks=2)
    assert_same_curve(run, one_process(*overrides), 1e-4 if eager else 5e-2)
    assert "uncompiled" not in run.log()


@pytest.mark.gpu(count=2)
@pytest.mark.newest_torch
def test_mixtral_trains_compiled_and_evaluates_with_no_kernels_from_the_hub(new_run, tmp_path):
    pytest.importorskip("transformers")
    from testbed.hf_models import make_tiny

    folder = make_tiny(tmp_path / "model", "mixtral", vocab_size=256)
    overrides, _ = documents.recipe(tmp_path, "concat", "model=hf", f"model.path={folder}")
    run = new_run().train(*overrides, "train.device=cuda", *layout("fsdp ep=2"), ranks=2)
    assert_compiled(run)
    assert_same_curve(run, new_run().train(*overrides), 5e-2)


@pytest.mark.gpu
@pytest.mark.newest_torch
def test_a_mixture_of_one_block_is_not_compiled_whole_outside_bf16(new_run, tmp_path):
    pytest.importorskip("transformers")
    from testbed.hf_models import make_tiny

    folder = make_tiny(tmp_path / "model", "mixtral", vocab_size=256, num_hidden_layers=1)
    model = ("model=hf", f"model.path={folder}", "train.steps=2", "train.precision=fp32")
    overrides, _ = documents.recipe(tmp_path, "concat", *model)
    run = new_run().train(*overrides, "train.device=cuda", "train.compile=true")
    assert_same_curve(run, new_run().train(*overrides), 1e-4)


@pytest.mark.parametrize(
    ("ranks", "settings", "complaint"),
    [
        (3, "fsdp cp=3", "strategy.cp=3 does not divide model.heads=4; use 1, 2 or 4"),
        (4, "fsdp cp=4 tp=2", "does not divide model.heads / strategy.tp=2; use 1 or 2"),
        (6, "fsdp cp=4", "does not divide the 6 rank(s); use 1 or 2, or a multiple of 4 ranks"),
        (4, "fsdp ep=4 model.experts=6", "does not divide model.experts=6; use 2, 3 or 6"),
        (4, "fsdp ep=3 model.experts=6", "does not divide the 4 rank(s); use 1 or 2"),
        (2, "fsdp async_tp=true", "strategy.async_tp has no effect without strategy.tp"),
        (2, "ddp model.head_size=5", "model.head_size=5 is odd"),
        (2, "fsdp ep=2", "needs model=llama with model.experts"),
        (2, "ddp model.active_experts=2", "has no effect without model.experts"),
        (2, "ddp model.experts=2 model.active_experts=3", "exceeds model.experts=2"),
        (2, "deepspeed optimizer._target_=trainer.optim.muon.Muon", "needs whole matrices"),
    ],
)
def test_what_does_not_fit_is_refused(new_run, capsys, ranks, settings, complaint):
    new_run().train(*BASE, *layout(settings), ranks=ranks, code=2)
    assert complaint in the_error(capsys)
