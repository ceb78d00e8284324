"""Every engine and layout gives the loss curve, the scores and the state of one process."""

import functools

import pytest
import torch
from testbed.helpers import (
    TINY,
    Run,
    assert_identical,
    assert_near_curve,
    assert_same_curve,
    the_error,
)
from testbed.user_code import REGRESSION

# Unequal target counts, 7 samples for any number of ranks, accumulation, and an active clip.
BASE = (
    *TINY,
    "model.layers=4",
    "data._target_=testbed.user_code.ragged",
    "train.global_batch=7",
    "train.micro_batch=2",
    "train.clip=0.25",
    "train.steps=6",
    "optimizer.weight_decay=0.1",
    "eval.every=3",
)
MODELS = {
    "gpt_tied": ("model.bias=true",),
    "gpt_untied": ("model.tie=false",),
    "llama_tied": ("model=llama", "model.kv_heads=2"),
    "llama_untied": ("model=llama", "model.kv_heads=2", "model.tie=false"),
}
LAYOUTS = {
    "fsdp2": (2, "fsdp"),
    "fsdp3": (3, "fsdp"),
    "fsdp_offload": (2, "fsdp offload=true"),
    "hsdp": (4, "fsdp replicas=2"),
    "tp": (2, "fsdp tp=2"),
    "gpipe": (2, "fsdp pp=2 schedule=gpipe"),
    "1f1b": (2, "fsdp pp=2 schedule=1f1b"),
    "interleaved": (2, "fsdp pp=2 schedule=interleaved"),
    "zero_bubble": (2, "fsdp pp=2 schedule=zero_bubble"),
    "pp3": (3, "fsdp pp=3"),
    "pp_fsdp_tp": (8, "fsdp pp=2 tp=2"),
    "pp_hsdp": (8, "fsdp pp=2 replicas=2 schedule=zero_bubble"),
    "hsdp_tp": (8, "fsdp tp=2 replicas=2"),
    "zero1": (2, "deepspeed zero=1"),
    "zero2": (3, "deepspeed zero=2"),
    "zero3": (3, "deepspeed zero=3"),
    "zero2_offload": (2, "deepspeed zero=2 offload=true"),
    "zero3_offload": (2, "deepspeed zero=3 offload=true"),
    "ds_pp": (2, "deepspeed pp=2"),
    "ds_pp3_offload": (3, "deepspeed pp=3 offload=true"),
    "ds_tp": (2, "deepspeed tp=2"),
    "ds_tp_zero2": (4, "deepspeed tp=2 zero=2"),
    "ds_pp_tp_dp": (8, "deepspeed pp=2 tp=2"),
}
RELAY = {
    "fsdp4": (4, "fsdp"),
    "ds_pp_tp": (4, "deepspeed pp=2 tp=2"),
    "pp_tp": (4, "fsdp pp=2 tp=2"),
    "ddp2": (2, "ddp"),
    "ds_pp_dp": (4, "deepspeed pp=2"),
}
# One of each way to hold state.
KINDS = ["fsdp3", "tp", "interleaved", "zero2", "zero3", "ds_pp", "ds_tp"]


def train(run, layout, *overrides, **options):
    ranks, settings = (LAYOUTS | RELAY)[layout]
    engine, *keys = settings.split()
    strategy = [f"strategy={engine}", *(f"strategy.{key}" for key in keys)]
    return run.train(*overrides, *strategy, ranks=ranks, **options)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return functools.cache(lambda *args: Run(tmp_path_factory.mktemp("one")).train(*args))


def cases(layouts, variants, slow=()):
    """Each layout with one variant in CI, and all pairs in `make test-soak`."""

    def marks(i, layout, j):
        if j != i % len(variants):
            return [pytest.mark.soak]
        return [pytest.mark.slow] * (
            LAYOUTS[layout][0] > 3 or "offload" in layout or layout in slow
        )

    return [
        pytest.param(layout, variant, marks=marks(i, layout, j))
        for i, layout in enumerate(layouts)
        for j, variant in enumerate(variants)
    ]


@pytest.mark.parametrize(("layout", "model"), cases(LAYOUTS, MODELS))
def test_a_layout_matches_one_process(one_process, new_run, layout, model):
    reference = one_process(*BASE, *MODELS[model])
    assert min(reference.column("grad_norm")) > 0.25
    run = train(new_run(), layout, *BASE, *MODELS[model])
    assert_same_curve(run, reference)
    assert run.column("val_accuracy") == pytest.approx(reference.column("val_accuracy"))
    # Adam blows up the rounding noise that is the whole gradient of a key's bias.
    state, expected = (
        {key: value for key, value in r.state().items() if "qkv.bias" not in key}
        for r in (run, reference)
    )
    torch.testing.assert_close(state, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", ["fsdp3", "zero1", "zero3"])
@pytest.mark.slow
def test_a_convolutional_model_matches_one_process(one_process, new_run, images, layout):
    overrides = (*images, "model=cnn", "model.channels=[5,7]", "train.steps=10", "train.clip=0.1")
    run = train(new_run(), layout, *overrides, "train.micro_batch=2")
    assert_same_curve(run, one_process(*overrides))
    torch.testing.assert_close(run.state(), one_process(*overrides).state(), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "precision"), cases(KINDS, ["bf16", "fp16"]))
def test_16_bits_stay_near_fp32(one_process, new_run, layout, precision):
    overrides = (*BASE, *MODELS["llama_tied"])
    run = train(new_run(), layout, *overrides, f"train.precision={precision}")
    assert_near_curve(run, one_process(*overrides), tolerance=2e-2)
    assert run.column("loss") != pytest.approx(one_process(*overrides).column("loss"), abs=1e-6)
    assert {tensor.dtype for tensor in run.state().values()} == {torch.float32}


@pytest.mark.parametrize(
    ("layout", "precision"),
    [
        *[pytest.param(k, "bf16", marks=[pytest.mark.slow] * ("tp" in k)) for k in KINDS],
        *[
            pytest.param(layout, precision, marks=pytest.mark.soak)
            for layout in LAYOUTS
            for precision in ("fp32", "bf16")
            if layout not in KINDS or precision == "fp32"
        ],
    ],
)
def test_a_layout_resumes_bit_identically(new_run, layout, precision):
    settings = (
        "model.dropout=0.1",
        "train.steps=4",
        "eval.every=0",
        f"train.precision={precision}",
    )
    resumed = train(new_run(), layout, *BASE, *settings, "train.stop_at=2", "eval.every=2")
    train(resumed, layout, *BASE, *settings)
    resumed.assert_resumed_at(2)
    assert_identical(resumed, train(new_run(), layout, *BASE, *settings))


@pytest.mark.slow
def test_one_run_is_handed_from_layout_to_layout(one_process, new_run):
    overrides = (*BASE, *MODELS["gpt_tied"], "eval.every=2", "train.steps=12")
    run = new_run()
    for stop, layout in enumerate(("fsdp4", "zero3", "ds_pp_tp", "pp_tp", "ddp2"), start=1):
        train(run, layout, *overrides, f"train.stop_at={2 * stop}")
    assert_same_curve(run.train(*overrides), one_process(*overrides))
    assert run.column("world_size")[::2] == [4, 3, 4, 4, 2, 1]


@pytest.mark.slow
def test_a_tied_weight_that_two_stages_cut_differently_is_restored(
    one_process, new_run, text, tmp_path
):
    # The embedding is over half of each stage, so ZeRO's partitions end inside it.
    overrides = (
        *text,
        "data.tokenizer=byte",
        "task._target_=testbed.faults.Paced",
        "train.steps=12",
    )
    overrides += ("train.micro_batch=2", "eval.every=0")
    fault = ("task.seconds=0.05", "task.how=kill", "task.at=17", "task.rank=3")
    fault += (f"task.marker={tmp_path}/struck",)
    run = train(new_run(), "ds_pp_dp", *overrides, *fault, "train.stop_at=10")
    assert_same_curve(run.train(*overrides), one_process(*overrides), evaluated=False)
    assert [event["source"] for event in run.events("resume")] == ["snapshot", "checkpoint"]


@pytest.mark.parametrize("layout", ["tp", "zero3", "ds_pp"])
@pytest.mark.slow
def test_initial_weights_are_exactly_those_of_one_process(one_process, new_run, layout):
    overrides = (*BASE, "optimizer.lr=0", "train.steps=1", "train.precision=bf16", "eval.every=0")
    states = (train(new_run(), layout, *overrides).state(), one_process(*overrides).state())
    ours, expected = ({k: v for k, v in s.items() if k.startswith("model.")} for s in states)
    assert expected
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [*KINDS, "zero_bubble"])
def test_activation_checkpointing_keeps_the_curve(one_process, new_run, layout):
    run = train(new_run(), layout, *BASE, "train.activation_checkpointing=true")
    assert_same_curve(run, one_process(*BASE))


LEAN = ("train.loss_chunk=5", "train.activation_checkpointing=selective")


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        ("ddp2", "llama_tied"),
        *cases(KINDS, ["gpt_tied", "llama_untied"], slow=("tp", "zero3", "ds_tp")),
    ],
)
def test_a_chunked_loss_and_selective_recomputation_keep_the_curve(
    one_process, new_run, layout, model
):
    overrides = (*BASE, *MODELS[model])
    lean = LEAN[: 1 if layout == "zero3" else 2]
    run = train(new_run(), layout, *overrides, *lean)
    reference = one_process(*overrides)
    assert_same_curve(run, reference)
    assert run.column("val_accuracy") == pytest.approx(reference.column("val_accuracy"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp2", "fsdp2"])
def test_float8_stays_near_bf16_and_its_checkpoint_is_an_ordinary_one(one_process, new_run, layout):
    overrides = (*BASE, "model=llama", "model.hidden=32", "train.precision=bf16", *LEAN)
    run = train(new_run(), layout, *overrides, "train.float8=true", "train.stop_at=3")
    assert_near_curve(run.train(*overrides), one_process(*overrides), tolerance=5e-2)
    run.assert_resumed_at(3)
    assert run.column("loss")[0] != pytest.approx(
        one_process(*overrides).column("loss")[0], abs=1e-5
    )


@pytest.mark.soak
@pytest.mark.parametrize("extra", [(), LEAN])
@pytest.mark.parametrize("layout", ["ddp2", "tp", "1f1b", "zero2"])
def test_compiled_blocks_keep_the_curve(one_process, new_run, layout, extra):
    run = train(new_run(), layout, *BASE, *extra, "train.compile=true")
    assert_same_curve(run, one_process(*BASE))


@pytest.mark.parametrize("layout", ["fsdp3", "zero2", "zero3"])
def test_a_users_model_needs_no_plan_and_a_bad_step_is_skipped(one_process, new_run, layout):
    overrides = (*REGRESSION, "model.spare=true", "model.frozen=true", "data.poisoned=[17]")
    overrides += ("train.steps=7", "optimizer=sgd", "optimizer.weight_decay=0.1")
    run = train(new_run(), layout, *overrides)
    assert run.events("step_skipped")
    assert_same_curve(run, one_process(*overrides))
    torch.testing.assert_close(run.state(), one_process(*overrides).state())


@pytest.mark.parametrize(
    ("layout", "extra"), cases(["fsdp2", "zero1", "zero3"], ["batch_norm", "spare"])
)
def test_a_bad_step_in_bf16_reaches_neither_weights_nor_buffers(new_run, layout, extra):
    overrides = (*REGRESSION, "data.poisoned=[17]", "train.steps=5", "train.precision=bf16")
    run = train(new_run(), layout, *overrides, f"model.{extra}=true", "train.micro_batch=2")
    assert len(run.events("step_skipped")) == 1
    assert all(tensor.isfinite().all() for tensor in run.state().values())


@pytest.mark.parametrize("model", ["Routed", "Awkward"])
def test_fsdp_keeps_the_curve_of_an_unusual_model(one_process, new_run, model):
    overrides = (*REGRESSION, f"model._target_=testbed.user_code.{model}", "train.micro_batch=1")
    overrides += ("train.steps=10",)
    assert_same_curve(train(new_run(), "fsdp2", *overrides), one_process(*overrides))


def test_zero_refuses_a_model_whose_parameters_come_and_go(new_run, capsys):
    train(new_run(), "zero2", *REGRESSION, "model._target_=testbed.user_code.Alternating", code=2)
    assert "only some batches" in the_error(capsys)


def test_a_pipeline_saves_a_buffer_that_lies_in_no_stage(new_run):
    run = train(
        new_run(), "1f1b", *REGRESSION, "model._target_=testbed.user_code.Chain", "train.steps=2"
    )
    assert run.state()["model.best"] == torch.inf
