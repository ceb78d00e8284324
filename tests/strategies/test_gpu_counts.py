"""What the recipes ask of a GPU at their real sizes, counted in the emulator's dry mode."""

import importlib.util

import pytest
from testbed import dry_run
from testbed.corpora import token_records
from testbed.helpers import TINY

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize(
    ("recipe", "ranks"),
    [
        ("llama_1b", 1),
        pytest.param("llama_8b", 8, marks=pytest.mark.soak),
        pytest.param("gpt3_175b", 512, marks=pytest.mark.newest_torch),
    ],
)
def test_a_recipe_runs_compiled_without_waits_in_the_planned_memory(recipe, ranks):
    found = dry_run.measure(ranks, f"model={recipe}")
    warm_up, *ordinary = found["steps"]
    planned = dry_run.planned_gib(ranks, f"model={recipe}", *found["layout"])
    assert warm_up["graphs"] > 0
    assert found["blocks"] > 0
    assert not found["notices"]
    for step in ordinary:
        assert step["syncs"] == 0
        assert step["eager_block_calls"] == 0
        assert step["compiled_block_calls"] == found["blocks"] * found["passes"]
        assert step["graphs"] == 0
        assert step["peak_gib"] == pytest.approx(planned, rel=0.05)
        assert step["allocator_retries"] == 0


@pytest.mark.soak
@pytest.mark.parametrize(
    ("overrides", "waits"),
    [
        ("model=llama_8b_128k", 0),
        ("model=moe_30b_a3b", 0),
        ("model=moe_30b_a3b strategy.ep=8 optimizer=muon train.global_batch=256", 1),
    ],
)
def test_long_contexts_and_experts_run_at_full_size(overrides, waits):
    """`waits` is how often the host waits in each pass through a block."""
    found = dry_run.measure(64, *overrides.split(), steps=2)
    step = found["steps"][-1]
    planned = dry_run.planned_gib(64, *overrides.split(), *found["layout"])
    assert not found["notices"]
    assert step["syncs"] == waits * found["blocks"] * found["passes"]
    assert (step["graphs"], step["allocator_retries"]) == (0, 0)
    assert step["peak_gib"] == pytest.approx(planned, rel=0.1)


SMOL = "model=hf model.path=HuggingFaceTB/SmolLM2-135M-Instruct model.context=256"


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, "model=llama model.kv_heads=2 model.context=256"),
        pytest.param(1, f"{SMOL} model.lora_rank=8", marks=pytest.mark.soak),
        pytest.param(
            8,
            f"{SMOL} strategy=fsdp train.activation_checkpointing=true data.packing=whole "
            "data.mask_documents=true train.micro_batch=2",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_records_of_any_lengths_compile_once_and_cause_no_wait(ranks, overrides, tmp_path):
    if SMOL in overrides and not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    token_records(tmp_path / "records.jsonl", count=2000, longest=250)
    data = ("data=jsonl", f"data.path={tmp_path}/records.jsonl")
    found = dry_run.measure(ranks, *overrides.split(), steps=12, data=data)
    warm_up, *ordinary = found["steps"]
    assert warm_up["graphs"] > 0
    assert not found["notices"]
    assert len({step["peak_gib"] for step in ordinary}) > 1
    for step in ordinary:
        assert (step["graphs"], step["syncs"], step["eager_block_calls"]) == (0, 0, 0)
        assert step["compiled_block_calls"] >= found["blocks"]


def test_fsdp_gathers_no_weights_that_it_is_about_to_use_again():
    overrides = ("strategy=fsdp", "train.global_batch=24", "train.micro_batch=1")
    found = dry_run.measure(8, *TINY, *overrides, "train.compile=false", steps=1)
    blocks = found["blocks"]
    passes = found["passes"]
    gathers = 1 + passes * (2 * blocks - 1)
    reductions = passes * (blocks + 1)
    # The last is for the gradient's norm.
    assert found["steps"][0]["collectives"] == gathers + reductions + 1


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
    assert "unbatched P2P" not in found["stderr"]
