"""The mixture of experts and Muon, against transformers and torch."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from testbed import documents, plain_loop
from testbed.helpers import the_error
from testbed.hf_models import make_tiny

from trainer.data.batching.boundaries import Boundaries
from trainer.models.attention import within_documents
from trainer.optim.muon import Muon

MOE = ("model=llama", "model.kv_heads=2", "model.experts=4", "model.hidden=24", "model.tie=false")


def as_transformers(ours):
    """transformers' Mixtral or Qwen3-MoE with the weights of a built-in model."""
    settings = ours.config
    kind = "Qwen3Moe" if settings.qk_norm else "Mixtral"
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=ours.head.out_features,
        hidden_size=settings.width,
        intermediate_size=settings.hidden,
        num_hidden_layers=settings.layers,
        num_attention_heads=settings.heads,
        num_key_value_heads=settings.kv_heads,
        num_local_experts=settings.experts,
        head_dim=settings.head_dim,
        rms_norm_eps=1e-5,
        num_experts_per_tok=2,
        # Only Qwen3-MoE reads these two.
        moe_intermediate_size=settings.hidden,
        norm_topk_prob=True,
        rope_parameters={"rope_type": "default", "rope_theta": settings.rope_theta},
    )
    weights = {
        "model.embed_tokens.weight": ours.embed.tokens.weight,
        "model.norm.weight": ours.norm.weight,
        "lm_head.weight": ours.head.weight,
    }
    size = settings.head_dim
    for number, block in enumerate(ours.blocks):
        groups = block.attention.qkv.weight.view(settings.kv_heads, -1, settings.width)
        q, k, v = groups.split([groups.shape[1] - 2 * size, size, size], dim=1)
        named = {
            **{
                f"self_attn.{n}_proj.weight": w.flatten(0, 1)
                for n, w in zip("qkv", (q, k, v), strict=True)
            },
            "self_attn.o_proj.weight": block.attention.out.weight,
            "input_layernorm.weight": block.attention_norm.weight,
            "post_attention_layernorm.weight": block.mlp_norm.weight,
            **{f"self_attn.{n}": w for n, w in block.attention.named_parameters() if "norm" in n},
            "mlp.gate.weight": block.mlp.router.weight,
            **{f"mlp.experts.{n}": w for n, w in block.mlp.experts.named_parameters()},
        }
        weights |= {f"model.layers.{number}.{name}": value for name, value in named.items()}
    theirs = getattr(transformers, f"{kind}ForCausalLM")(config)
    theirs.load_state_dict(weights)
    return theirs


def mean_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def assert_same_steps(run, plain, tolerance):
    for key in ("loss", "grad_norm"):
        assert run.column(key) == pytest.approx([row[key] for row in plain.rows], abs=tolerance)


@pytest.mark.parametrize("attention", ["", "model.head_size=6 model.qk_norm=true"])
def test_without_balancing_it_trains_as_transformers_and_qwen3_do(text, new_run, attention):
    overrides = (*text, *MOE, "model.balance_rate=0", "train.steps=8", "schedule.decay=constant")
    overrides += (*attention.split(),)
    ours, data = plain_loop.materials(overrides)
    theirs = as_transformers(ours)
    optimizer = torch.optim.AdamW(plain_loop.decay_groups(theirs), lr=1e-3)
    batches = plain_loop.batches(data, [7] * 8)
    plain = plain_loop.train(
        theirs, [optimizer], lambda x, y: mean_loss(theirs(x).logits, y), batches
    )
    assert_same_steps(new_run().train(*overrides), plain, 1e-5)


def test_the_bias_evens_the_load_out_and_is_in_the_checkpoint(text, new_run):
    overrides = (*text, *MOE, "model.layers=1", "train.steps=80", "train.global_batch=32")
    overrides += ("model.experts=8", "optimizer.lr=1e-2")
    balanced = new_run().train(*overrides)
    free = new_run().train(*overrides, "model.balance_rate=0")
    ours, theirs = (sum(run.column("expert_load_max")[-20:]) / 20 for run in (balanced, free))
    assert ours - 1 < (theirs - 1) / 2
    assert balanced.state()["model.blocks.0.mlp.router.nudges"].any()


@pytest.mark.parametrize(
    ("kind", "options", "settings"),
    [
        ("mixtral", {"sliding_window": 5, "num_key_value_heads": 1}, "cp=2 ep=2"),
        pytest.param("qwen3_moe", {}, "ep=2", marks=pytest.mark.slow),
        pytest.param("llama", {}, "cp=2", marks=pytest.mark.slow),
        pytest.param(
            "gpt2",
            dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0),
            "cp=2",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_split_hugging_face_model_matches_transformers(
    new_run, tmp_path, kind, options, settings
):
    folder = make_tiny(tmp_path / "model", kind, vocab_size=256, **options)
    overrides, pieces = documents.recipe(tmp_path, "concat", "model=hf", f"model.path={folder}")
    split = ("strategy=fsdp", *(f"strategy.{key}" for key in settings.split()))
    run = new_run().train(*overrides, *split, ranks=2)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    documents.assert_as_one_by_one(run, theirs, lambda tokens: theirs(tokens).logits, pieces)
    assert run.column("mfu")


@pytest.mark.parametrize("window", [1, 4, 7])
def test_a_window_needs_no_mask_larger_than_itself(window, monkeypatch):
    q, k, v = torch.randn(3, 1, 23, 2, 4, generator=torch.Generator().manual_seed(0))
    attend = F.scaled_dot_product_attention
    mask = torch.ones(23, 23, dtype=torch.bool).tril().triu(1 - window)
    expected = attend(*(x.transpose(1, 2) for x in (q, k, v)), attn_mask=mask).transpose(1, 2)

    def with_a_small_mask(*tensors, attn_mask, **options):
        assert attn_mask is None or attn_mask.numel() <= 2 * window**2
        return attend(*tensors, attn_mask=attn_mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", with_a_small_mask)
    boundaries = Boundaries.of(torch.tensor([23]).numpy(), 1, 23)
    torch.testing.assert_close(within_documents(q, k, v, boundaries, window=window), expected)


@pytest.mark.parametrize(("rounding", "tolerance"), [(True, 5e-2), (False, 1e-4)])
def test_muon_follows_torchs_as_far_as_bf16_allows(text, new_run, monkeypatch, rounding, tolerance):
    if not rounding:
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    overrides = (*text, "optimizer=muon", "train.steps=8", "schedule.decay=constant")
    model, data = plain_loop.materials(overrides)
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
    rest = plain_loop.decay_groups(model)
    rest[0]["params"] = [p for p in rest[0]["params"] if p not in set(matrices)]
    muon = torch.optim.Muon(matrices, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
    optimizers = [muon, torch.optim.AdamW(rest, lr=1e-3)]
    batches = plain_loop.batches(data, [7] * 8)
    plain = plain_loop.train(model, optimizers, lambda x, y: mean_loss(model(x), y), batches)
    run = new_run().train(*overrides)
    assert_same_steps(run, plain, tolerance / 10)
    state = run.state()
    for name, parameter in model.named_parameters():
        assert (state[f"model.{name}"] - parameter).norm() < tolerance * (
            parameter - before[name]
        ).norm()


def test_muon_takes_each_expert_by_itself_and_skips_on_the_device():
    draw = torch.Generator().manual_seed(0)
    stack = torch.randn(3, 12, 8, generator=draw)
    apart = [matrix.clone() for matrix in stack]
    together, alone = Muon([stack]), Muon(apart)
    for skipped in (0.0, 1.0, 0.0):
        gradient = torch.randn(stack.shape, generator=draw) * torch.tensor([1, 9, 99]).view(3, 1, 1)
        stack.grad = gradient * (torch.nan if skipped else 4)
        together.grad_scale = torch.tensor(4.0)
        together.found_inf = torch.tensor(skipped)
        together.step()
        for matrix, its_gradient in zip(apart, gradient, strict=True):
            matrix.grad = None if skipped else its_gradient
        alone.step()
    torch.testing.assert_close(stack, torch.stack(apart))


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("optimizer.momentun=0.9", "did you mean optimizer.momentum"),
        ("optimizer.ns_steps=0", "ns_steps from 1"),
    ],
)
def test_muons_arguments_are_checked(text, new_run, capsys, setting, complaint):
    new_run().train(*text, "optimizer=muon", setting, code=2)
    assert complaint in the_error(capsys)
