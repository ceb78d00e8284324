"""By default a Hugging Face model trains on the loss that it computes itself."""

import pytest
import torch
import transformers
from testbed import hf_samples
from testbed.helpers import the_error
from testbed.hf_models import make_tiny

pytestmark = pytest.mark.slow
ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
LAYERS = {f"{side}_layers": 1 for side in ("encoder", "decoder")}
SIZES = LAYERS | {
    f"{side}_{key}": 4 for side in ("encoder", "decoder") for key in ("attention_heads", "ffn_dim")
}
WHISPER = SIZES | {"num_mel_bins": 8, "max_source_positions": 8, "decoder_start_token_id": 1}
WAV2VEC = {
    **{"conv_dim": [4, 4], "conv_stride": [3, 3], "conv_kernel": [3, 3], "layerdrop": 0.0},
    **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0},
    **{f"{key}_dropout": 0.0 for key in ("hidden", "activation", "attention", "final")},
}
BAMBA = {"z_loss_coefficient": 0.1, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4}
BAMBA |= {"mamba_chunk_size": 5, "attn_layer_indices": [1]}
BERT = {"num_labels": 1, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
# The architecture, its Auto class, its settings and its samples.
MODELS = {
    "llama": ("llama", "CausalLM", {}, "left_padded"),
    "balance_loss": ("mixtral", "CausalLM", ROUTED, "text"),
    "z_loss": ("bamba", "CausalLM", BAMBA, "text"),
    "regression": ("bert", "SequenceClassification", BERT, "scores"),
    "answers": ("bert", "QuestionAnswering", BERT | {"num_labels": 2}, "answers"),
    "whisper": ("whisper", "SpeechSeq2Seq", WHISPER, "transcripts"),
    "ctc_sum": ("wav2vec2", "CTC", WAV2VEC, "speech"),
    "ctc_mean": ("wav2vec2", "CTC", WAV2VEC | {"ctc_loss_reduction": "mean"}, "speech"),
}
ONE_IMAGE = "data._target_=testbed.hf_samples.OneImage"
STEPS = (
    *("optimizer=sgd", "optimizer.lr=0.01", "optimizer.momentum=0", "optimizer.weight_decay=0.5"),
    *("schedule.decay=constant", "train.steps=2", "train.clip=0", "train.global_batch=4"),
)


def samples(kind, *more):
    return ("data._target_=testbed.hf_samples.data", f"data.kind={kind}", *more)


def from_hub(folder):
    return ("model=hf", f"model.path={folder}", "model.context=10")


def by_hand(folder):
    return ("model._target_=testbed.hf_samples.load", f"model.folder={folder}")


def assert_as_transformers(run, folder, kind, frozen=()):
    model = hf_samples.load(folder).train()
    # `from_pretrained` forgets what the constructor has frozen, such as Whisper's sinusoids.
    for name, parameter in type(model)(model.config).named_parameters():
        model.get_parameter(name).requires_grad_(
            parameter.requires_grad and not name.startswith(frozen)
        )
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, 0.5), (False, 0))
    ]
    optimizer = torch.optim.SGD(groups, 0.01)
    losses = []
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(**hf_samples.batch(kind)).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert run.column("loss") == pytest.approx(losses, rel=2e-5)
    state = run.state()
    for name, weight in model.named_parameters():
        torch.testing.assert_close(state[f"model.{name}"], weight, atol=2e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """A vision-language model."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 64, "num_hidden_layers": 2, "num_key_value_heads": 2}
    vision = sizes | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    settings = transformers.Gemma3Config(
        text_config=text | {"head_dim": 8},
        vision_config=vision,
        mm_tokens_per_image=4,
        image_token_index=hf_samples.IMAGE,
    )
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("gemma")
    model = transformers.Gemma3ForConditionalGeneration(settings)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_weights_are_those_of_transformers(name, new_run, tmp_path):
    architecture, auto, settings, kind = MODELS[name]
    folder = make_tiny(tmp_path / name, architecture, f"AutoModelFor{auto}", **settings)
    split = ["train.micro_batch=3"] * (name not in ("balance_loss", "z_loss"))
    run = new_run().train(*from_hub(folder), *samples(kind), *STEPS, *split)
    assert_as_transformers(run, folder, kind)


@pytest.mark.parametrize(
    ("built", "shifted", "layout"),
    [
        (from_hub, False, "strategy=fsdp"),
        (from_hub, True, "strategy=deepspeed"),
        (by_hand, False, "strategy=ddp"),
    ],
)
def test_a_vision_language_model_learns_the_next_token_and_keeps_its_idle_tower(
    gemma, new_run, built, shifted, layout
):
    data = samples("text", f"data.shifted={shifted}")
    run = new_run().train(*built(gemma), *data, *STEPS, layout, ranks=2)
    assert_as_transformers(run, gemma, "text")


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_tower_trains_alone_though_only_one_rank_has_an_image(gemma, new_run, layout):
    frozen = ("param_groups.text.match=model.language_model.*", "param_groups.text.frozen=true")
    run = new_run().train(
        *from_hub(gemma), ONE_IMAGE, *frozen, *STEPS, f"strategy={layout}", ranks=2
    )
    assert_as_transformers(run, gemma, "one_image", frozen="model.language_model.")


def test_zero_refuses_images_that_only_some_samples_have(gemma, new_run, capsys):
    new_run().train(*from_hub(gemma), ONE_IMAGE, *STEPS, "strategy=deepspeed", ranks=2, code=2)
    assert "use strategy=ddp or strategy=fsdp" in capsys.readouterr().err


def test_a_loss_with_two_divisors_keeps_its_groups_on_more_ranks(new_run, tmp_path):
    folder = make_tiny(tmp_path / "model", "bert", "AutoModelForPreTraining", **BERT)
    recipe = (*by_hand(folder), *samples("two_kinds"), *STEPS)
    run = new_run().train(*recipe, "train.stop_at=1").train(*recipe, ranks=2)
    assert_as_transformers(run, folder, "two_kinds")


def test_a_wrapper_that_may_learn_to_copy_is_refused(tiny_llama, new_run, capsys):
    model = ("model._target_=testbed.hf_samples.Wrapper", f"model.folder={tiny_llama}")
    new_run().train(*model, *samples("text"), code=2)
    assert "may learn to copy" in capsys.readouterr().err


@pytest.mark.parametrize("built", [from_hub, by_hand])
def test_the_balance_loss_leaves_the_padding_of_shifted_samples_out(built, new_run, tmp_path):
    folder = make_tiny(tmp_path / "model", "mixtral", **ROUTED)
    pairs = ["data._target_=testbed.hf_samples.pairs"]
    data = pairs if built is from_hub else samples("text", "data.shifted=true")
    assert_as_transformers(new_run().train(*built(folder), *data, *STEPS), folder, "text")


def test_layers_that_are_skipped_at_random_train_under_fsdp_and_zero_names_them(
    new_run, tmp_path, capsys
):
    settings = SIZES | {"encoder_layers": 3, "encoder_layerdrop": 0.5, "decoder_start_token_id": 1}
    folder = make_tiny(tmp_path / "model", "m2m_100", "AutoModelForSeq2SeqLM", **settings)
    recipe = (*from_hub(folder), *samples("translations"), *STEPS, "train.steps=6")
    sharded, whole = (new_run().train(*recipe, f"strategy={s}", ranks=2) for s in ("fsdp", "ddp"))
    assert not sharded.failures()
    torch.testing.assert_close(sharded.state(), whole.state())
    capsys.readouterr()
    new_run().train(*recipe, "strategy=deepspeed", code=2)
    assert "encoder_layerdrop=0.5" in the_error(capsys)


def test_a_torch_loss_takes_the_logits_of_a_model_that_the_user_has_built(new_run, tmp_path):
    folder = make_tiny(tmp_path / "model", "bert", "AutoModelForSequenceClassification", **BERT)
    task = "task._target_=torch.nn.MSELoss"
    run = new_run().train(*by_hand(folder), *samples("scores"), *STEPS, task)
    assert_as_transformers(run, folder, "scores")
