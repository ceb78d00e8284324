"""What the recipes ask of a GPU at their real sizes, counted in the emulator's dry mode."""

import pytest
from testbed import dry_run
from testbed.corpora import token_records
from testbed.helpers import TINY

pytestmark = pytest.mark.emulated


def assert_fits_as_planned(found, planned):
    """The emulator holds 3 GiB back. A retry means that the allocator has had to free its cache."""
    _, *ordinary = found["steps"]
    assert not found["notices"]
    for step in ordinary:
        assert (step["graphs"], step["eager_block_calls"], step["allocator_retries"]) == (0, 0, 0)
        assert step["compiled_block_calls"] == found["blocks"] * found["passes"] > 0
        assert 0.85 * planned < step["reserved_gib"] < 1.03 * planned


@pytest.mark.parametrize(
    ("recipe", "ranks"),
    [
        pytest.param(*case, marks=[pytest.mark.newest_torch] * (case[0] != "llama_1b"))
        for case in dry_run.RECIPES
    ],
)
def test_a_recipe_runs_compiled_without_waits_in_the_planned_memory(recipe, ranks):
    found = dry_run.measure(ranks, f"model={recipe}", most_passes=3)
    assert_fits_as_planned(found, dry_run.planned_gib(ranks, f"model={recipe}", *found["layout"]))
    assert found["attention"].startswith("attention runs on cuDNN")
    for step in found["steps"][1:]:
        assert (step["syncs"], step["cudnn_plans"]) == (0, 0)
        assert step["cudnn_calls"] >= step["compiled_block_calls"]


@pytest.mark.newest_torch
def test_experts_at_full_size_compile_whole_and_wait_once_in_each_block():
    overrides = ("model=qwen3_30b_a3b", "strategy.ep=8", "optimizer=muon", "train.global_batch=256")
    overrides += ("train.activation_checkpointing=selective",)
    found = dry_run.measure(64, *overrides, most_passes=3)
    assert_fits_as_planned(found, dry_run.planned_gib(64, *overrides, *found["layout"]))
    assert found["steps"][-1]["syncs"] == found["blocks"] * found["passes"]


@pytest.mark.newest_torch
@pytest.mark.parametrize(
    ("name", "layout"), [("Qwen3-30B-A3B", "strategy.ep=8"), ("gpt-oss-120b", "")]
)
def test_a_published_mixture_is_planned_and_no_rank_ever_holds_it_whole(name, layout, tmp_path):
    from testbed import published  # The oldest torch comes without transformers.

    model = ("model=hf", f"model.path={published.hollow(tmp_path, name)}", "model.context=4096")
    overrides = (*model, "strategy=auto", "train.global_batch=256", *layout.split())
    found = dry_run.measure(64, *overrides, most_passes=2, steps=2)
    step = found["steps"][-1]
    assert not found["notices"]
    assert (step["graphs"], step["eager_block_calls"], step["allocator_retries"]) == (0, 0, 0)
    shards = 64 // int(dict(key.split("=") for key in found["layout"]).get("strategy.replicas", 1))
    share = 4 * published.PARAMETERS[name] / shards / 2**30
    assert found["held_gib"] == pytest.approx(share, rel=0.02)
    assert found["host_gib"] < 4


@pytest.mark.parametrize("tp", [1, 2])
def test_a_users_class_of_30b_is_never_whole_on_a_gpu(tp):
    model = ("model._target_=testbed.user_code.Giant", "data.context=512", "train.global_batch=64")
    found = dry_run.measure(64, *model, "strategy=fsdp", f"strategy.tp={tp}", "train.compile=false")
    share, block = 4 * 30e9 / 64 / 2**30, 4 * 30e9 / 73 / 2**30
    assert found["held_gib"] == pytest.approx(share, rel=0.1)
    assert found["built_gib"] < share + block  # The trial of its loss takes one block.
    assert [step["allocator_retries"] for step in found["steps"]] == [0] * 3


SMOL = "model=hf model.path=HuggingFaceTB/SmolLM2-135M-Instruct model.context=256"


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, "model=llama model.kv_heads=2 model.context=256"),
        pytest.param(1, f"{SMOL} model.lora_rank=8", marks=pytest.mark.newest_torch),
        pytest.param(
            8,
            f"{SMOL} strategy=fsdp train.activation_checkpointing=true data.packing=whole "
            "data.mask_documents=true train.micro_batch=2",
            marks=pytest.mark.newest_torch,
        ),
    ],
)
def test_records_of_any_lengths_compile_once_and_cause_no_wait(ranks, overrides, tmp_path):
    token_records(tmp_path / "records.jsonl", count=2000, longest=250)
    data = ("data=jsonl", f"data.path={tmp_path}/records.jsonl")
    found = dry_run.measure(ranks, *overrides.split(), steps=12, data=data)
    warm_up, *ordinary = found["steps"]
    assert warm_up["graphs"] > 0
    assert not found["notices"]
    assert len({step["peak_gib"] for step in ordinary}) > 1
    for step in ordinary:
        assert (step["graphs"], step["syncs"], step["eager_block_calls"]) == (0, 0, 0)
        assert step["cudnn_plans"] == 0
        assert step["compiled_block_calls"] >= found["blocks"]


def step_of(ranks, *overrides):
    """The counts of an uncompiled second step of 3 passes, through 3 blocks of a tiny Llama."""
    model = ("model=llama", *TINY, "model.layers=3", "model.width=32", "train.compile=false")
    batch = ("strategy=fsdp", f"train.global_batch={3 * ranks}", "train.micro_batch=1")
    return dry_run.measure(ranks, *model, *batch, *overrides, steps=2, trace=True)["steps"][-1]


def count(step, kind):
    return sum(name.startswith(kind) for name in step["trace"])


@pytest.mark.parametrize(
    ("setting", "gathers", "units"),
    [
        # The last block's backward pass follows at once, and the next pass starts with the ends.
        ("model.tie=true", 1 + 3 * (2 * 3 - 1), 4),
        ("model.tie=false strategy.keep_gathered=true", 5, 5),
    ],
)
def test_fsdp_gathers_no_weights_that_it_is_about_to_use_again(setting, gathers, units):
    step = step_of(8, *setting.split())
    assert (count(step, "all_gather"), count(step, "reduce_scatter")) == (gathers, 3 * units)
    assert step["collectives"] == gathers + 3 * units + 1  # The last is for the gradient's norm.


EXPERTS = ("model.experts=8", "model.hidden=16", "strategy.ep=2")


def test_the_head_is_reduced_before_the_blocks_and_experts_are_gathered_ahead():
    trace = step_of(4, *EXPERTS, "model.tie=false")["trace"]
    # By the time that the first block's tokens travel, the host has asked for the embedding and
    # for two blocks with their experts.
    assert trace[: trace.index("all_to_all")] == ["all_gather"] * 5
    forward = 3 * 3  # In each block the counts travel, and the tokens there and back.
    exchanges = [place for place, name in enumerate(trace) if name == "all_to_all"]
    assert exchanges[forward - 1] < trace.index("reduce_scatter") < exchanges[forward]


def test_selective_recomputation_repeats_no_reduction_no_all_to_all_and_no_wait():
    layout = (*EXPERTS, "strategy.tp=2", "strategy.cp=2", "train.global_batch=6")
    plain = step_of(8, *layout)
    recomputed = step_of(8, *layout, "train.activation_checkpointing=selective")
    for kind in ("reduce_scatter", "all_to_all", "all_reduce"):
        assert count(recomputed, kind) == count(plain, kind) > 0
    assert recomputed["syncs"] == plain["syncs"] == 3 * 3


def test_muons_results_are_sent_once_however_many_replicas_there_are():
    model = ("model=llama", *TINY, "model.width=256", "train.compile=false", "strategy=ddp")
    adamw, muon = (
        dry_run.measure(64, *model, "train.global_batch=64", f"optimizer={name}", steps=2)
        for name in ("adamw", "muon")
    )
    matrices = 2 * 256 * (4 * 256 + 3 * 704)
    assert muon["steps"][-1]["bytes_sent"] - adamw["steps"][-1]["bytes_sent"] == 2 * matrices


@pytest.mark.newest_torch
def test_async_tensor_parallelism_fuses_collectives_with_matmuls():
    model = ("model=llama", "model.layers=2", "model.width=1024", "model.context=1024")
    layout = ("strategy=fsdp", "strategy.tp=2", "strategy.async_tp=true", "train.global_batch=2")
    found = dry_run.measure(2, *model, *layout, steps=1)
    assert not found["notices"]
    assert set(found["fused"]) == {"fused_all_gather_matmul", "fused_matmul_reduce_scatter"}


def test_deepspeeds_timer_adds_no_waits_after_warm_up():
    overrides = ("strategy=deepspeed", "strategy.zero=2", "train.compile=false")
    _, second, *later = dry_run.measure(8, *TINY, *overrides, steps=4)["steps"]
    assert [step["syncs"] for step in later] == [second["syncs"]] * 2


@pytest.mark.parametrize(
    ("layout", "most"),
    [
        ("strategy=deepspeed", 1),
        ("strategy=deepspeed strategy.zero=1 strategy.tp=2 strategy.pp=4", 5),
        ("strategy=fsdp strategy.tp=2 strategy.pp=4 strategy.replicas=2", 6),
    ],
)
def test_512_ranks_make_their_groups_in_a_few_splits(layout, most):
    model = (*TINY, "model.layers=4", "model.tie=true", "train.global_batch=512")
    found = dry_run.measure(512, *model, *layout.split(), steps=0)
    assert 0 < found["splits"] <= most
    # DeepSpeed's pipeline makes its first transfer as it starts.
    assert "unbatched P2P" not in found["output"]
