"""The built-in models, their initial weights, their FLOPs and the CPU's matmuls."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from trainer.config.schema.model import CNNConfig, GPTConfig, LlamaConfig
from trainer.data import DataInfo
from trainer.models import initial
from trainer.models.llama import Rotary
from trainer.models.spec import spec_of
from trainer.planning import quick_profile
from trainer.training.setup.components import build_model

INFO = DataInfo("", vocab_size=50, classes=4, shape=[1, 12, 12])
DECODERS = [GPTConfig(bias=True), LlamaConfig(kv_heads=2, tie=False)]


def built(config, seed=0):
    model = build_model(config, INFO, seed)
    initial.materialise(model, seed, torch.device("cpu"))
    return model


@pytest.mark.parametrize("config", DECODERS)
def test_a_decoder_does_not_see_the_future(config):
    model = built(config)
    tokens = torch.arange(10).unsqueeze(0)
    changed = torch.where(tokens == 6, 30, tokens)
    same = torch.isclose(model(tokens), model(changed), atol=1e-7).all(-1)
    assert same[0].tolist() == [True] * 6 + [False] * 4
    assert (model.head.weight is model.embed.tokens.weight) == config.tie


def test_gpt_has_the_size_of_gpt2():
    config = GPTConfig(layers=12, heads=12, width=768, context=1024, bias=True, vocab_size=50257)
    model = build_model(config, INFO, 0)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert sum(parameter.numel() for parameter in model.parameters()) == 124_439_808


def test_rotary_scores_depend_on_distance_alone():
    rotary = Rotary(LlamaConfig())
    q, k = (rotary(torch.randn(32).expand(1, 20, 1, 32)).squeeze() for _ in range(2))
    scores = q @ k.T
    torch.testing.assert_close(scores[1:, 1:], scores[:-1, :-1], atol=1e-4, rtol=0)
    assert not torch.allclose(scores[0, 0], scores[0, 1])


def test_initial_weights_depend_on_seed_and_name_alone():
    name = "blocks.1.mlp.up.weight"
    small = built(GPTConfig(width=256, layers=2))
    deep = built(GPTConfig(width=256, layers=3))
    whole = small.get_parameter(name).detach().flatten()
    assert torch.equal(whole, deep.get_parameter(name).flatten())
    assert not torch.equal(whole, built(GPTConfig(width=256), seed=1).get_parameter(name).flatten())
    draw = spec_of(small).initial_values
    start = initial.BLOCK + 5
    stop = 3 * initial.BLOCK - 7
    assert torch.equal(
        initial.flat_values(draw, 0, name, len(whole), start, stop), whole[start:stop]
    )
    assert whole.std().item() == pytest.approx((0.4 / 256) ** 0.5, rel=0.02)


@pytest.mark.parametrize(
    ("config", "inputs"),
    [(DECODERS[1], torch.zeros(2, 16, dtype=torch.long)), (CNNConfig(), torch.zeros(2, 1, 12, 12))],
)
def test_the_flops_behind_mfu_are_those_that_torch_counts(config, inputs):
    model = built(config)
    math_attention = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with math_attention, FlopCounterMode(display=False) as counter:
        model(inputs).sum().backward()
    profile = quick_profile.profiler(config, model, inputs, 4)(4, 4)
    assert profile.flops == pytest.approx(counter.get_total_flops() / 2, rel=0.03)


def test_a_torchvision_classifier_learns_grey_images_under_its_own_names(images, new_run):
    from torchvision.models import resnet18

    overrides = ("model=torchvision", "train.steps=12", "train.activation_checkpointing=true")
    run = new_run().train(*images, *overrides, ranks=2)
    assert min(run.column("loss")[-4:]) < run.column("loss")[0] / 2
    weights = {
        k.removeprefix("model."): v for k, v in run.state().items() if k.startswith("model.")
    }
    # Fashion-MNIST names 10 classes, though these files hold only 4.
    assert not resnet18(num_classes=10).load_state_dict(weights).missing_keys
