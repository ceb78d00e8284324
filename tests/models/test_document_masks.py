"""Packed or flat documents give the loss and gradients of the same documents run one by one."""

import json

import numpy as np
import pytest
import transformers
from testbed import plain_loop
from testbed.corpora import token_records
from testbed.documents import assert_as_one_by_one, recipe
from testbed.helpers import TINY, assert_same_curve, the_error
from testbed.hf_models import make_tiny

slow = pytest.mark.slow


def check_hugging_face(new_run, tmp_path, kind, packing, layout="ddp", **options):
    folder = make_tiny(tmp_path / "model", kind, vocab_size=256, **options)
    own = ("model=hf", f"model.path={folder}", "model.dropout=0")
    overrides, documents = recipe(tmp_path, packing, *own)
    ranks = 2 ** layout.count("p=2") if "p=2" in layout else 1 + (layout != "ddp")
    run = new_run().train(*overrides, *f"strategy={layout}".split(), ranks=ranks)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_as_one_by_one(run, model, lambda x: model(x, use_cache=False).logits, documents)
    return run


@pytest.mark.parametrize(
    ("packing", "layout"),
    [
        ("none", "ddp"),
        ("concat", "fsdp"),
        pytest.param("whole", "deepspeed strategy.zero=3", marks=slow),
        pytest.param("concat", "fsdp strategy.tp=2 strategy.pp=2", marks=slow),
        pytest.param("whole", "deepspeed strategy.tp=2 strategy.pp=2", marks=slow),
        pytest.param("whole", "ddp", marks=slow),
        pytest.param("none", "deepspeed strategy.zero=2", marks=slow),
        pytest.param("none", "fsdp strategy.tp=2 train.activation_checkpointing=true", marks=slow),
        pytest.param("none", "fsdp strategy.pp=2 strategy.schedule=gpipe", marks=slow),
    ],
)
def test_qwen3_under_each_layout(packing, layout, new_run, tmp_path):
    check_hugging_face(new_run, tmp_path, "qwen3", packing, layout, num_key_value_heads=2)


WINDOWS = {
    "mistral": {"sliding_window": 4},
    "starcoder2": {"sliding_window": 4},
    "phi3": {"sliding_window": 4},
    "mixtral": {"sliding_window": 4},
    "gemma3_text": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    **{
        kind: {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
        for kind in ("qwen2", "qwen3")
    },
    "qwen3_moe": {"use_sliding_window": True, "sliding_window": 4},
    "smollm3": {"use_sliding_window": True, "sliding_window": 4, "no_rope_layers": [1, 0]},
}
FLAT = ("llama", "gemma2", "phi", "gpt2", "gpt_neox", "olmo2", "cohere", "opt", "deepseek_v3")
# These take each document as a row of its own.
AS_ROWS = ("mamba", "bloom", "gpt_oss")


@slow
@pytest.mark.parametrize("kind", [*WINDOWS, *FLAT, *AS_ROWS])
def test_each_architecture(kind, new_run, tmp_path):
    check_hugging_face(new_run, tmp_path, kind, "concat", **WINDOWS.get(kind, {}))


@pytest.mark.parametrize(
    ("kind", "packing", "layout"),
    [
        pytest.param("bloom", "none", "fsdp", marks=slow),
        pytest.param("gemma3_text", "whole", "fsdp strategy.tp=2", marks=slow),
        pytest.param("gemma2", "whole", "deepspeed strategy.tp=2", marks=slow),
    ],
)
def test_other_architectures_on_two_ranks(kind, packing, layout, new_run, tmp_path):
    check_hugging_face(new_run, tmp_path, kind, packing, layout)


SUMMED = ("task._target_=torch.nn.CrossEntropyLoss",)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("gpt", ()),
        ("llama", ("strategy=fsdp", "strategy.pp=2", *SUMMED)),
        pytest.param("gpt", ("strategy=fsdp", "strategy.tp=2", *SUMMED), marks=slow),
        pytest.param("llama", ("strategy=deepspeed", "strategy.pp=2"), marks=slow),
    ],
)
def test_a_built_in_model_also_with_a_users_loss(kind, layout, new_run, tmp_path):
    overrides, documents = recipe(tmp_path, "whole", f"model={kind}", *TINY)
    run = new_run().train(*overrides, *layout, ranks=2 if layout else 1)
    model, _ = plain_loop.materials(overrides)
    assert_as_one_by_one(run, model, model, documents)


def test_a_mixture_keeps_its_curve_on_three_ranks_across_a_resume(corpus, new_run, tmp_path):
    token_records(tmp_path / "records.jsonl", count=40)
    sources = {
        "records": {"name": "jsonl", "path": str(tmp_path / "records.jsonl")},
        "text": {"name": "text", "path": str(corpus)},
    }
    keys = [f"data.sources.{a}.{b}={c}" for a in sources for b, c in sources[a].items()]
    overrides = (*TINY, "data=mixture", *keys, "train.global_batch=5", "train.steps=4")
    run = new_run().train(*overrides, "train.stop_at=2", "train.micro_batch=1", ranks=3)
    run.train(*overrides).assert_resumed_at(2)
    # A user's loss is given padded samples, as every run was before.
    padded = new_run().train(*overrides, *SUMMED)
    assert "micro-batches of up to 60 tokens" in run.log()
    assert run.column("loss") == pytest.approx(padded.column("loss"), abs=1e-5)
    assert run.column("val_count")[-1] == padded.column("val_count")[-1]
    assert run.column("val_loss")[-1] == pytest.approx(padded.column("val_loss")[-1], abs=1e-5)


@slow
def test_token_files_are_divided_at_the_end_of_text(tiny_llama, new_run, tmp_path):
    records = token_records(tmp_path / "unused.jsonl")
    documents = [[*record["input_ids"], 1] for record in records]
    np.save(tmp_path / "tokens.npy", np.concatenate(documents))
    (tmp_path / "d.jsonl").write_text(
        "".join(json.dumps({"input_ids": d}) + "\n" for d in documents)
    )
    common = (*TINY, f"data.tokenizer={tiny_llama}", "data.mask_documents=true", "train.steps=2")
    tokens = new_run().train(*common, "data=tokens", f"data.path={tmp_path}/tokens.npy")
    jsonl = ("data=jsonl", f"data.path={tmp_path}/d.jsonl", "data.packing=concat")
    assert_same_curve(tokens, new_run().train(*common, *jsonl))


def test_masks_that_cannot_be_kept_are_refused(text, new_run, tmp_path, capsys):
    np.save(tmp_path / "tokens.npy", np.arange(200))
    tokens = ("data=tokens", f"data.path={tmp_path}/tokens.npy", "data.vocab_size=200")
    new_run().train(*TINY, *tokens, "data.mask_documents=true", code=2)
    assert "which token ends a document" in the_error(capsys)
    own = ("model._target_=torch.nn.Embedding", "model.num_embeddings=99", "model.embedding_dim=99")
    data = (*text[len(TINY) :], "data.context=8", "data.mask_documents=true")
    new_run().train(*own, *data, *SUMMED, code=2)
    assert "does not go with the task CrossEntropyLoss" in the_error(capsys)


@slow
def test_a_routers_balance_loss_goes_with_masks(new_run, tmp_path):
    # The coefficient is too small to change the loss, and still makes the model compute it.
    routed = {"output_router_logits": True, "router_aux_loss_coef": 1e-9}
    check_hugging_face(new_run, tmp_path, "mixtral", "whole", **routed)
