"""`pitstop sample` and `eval.prompts` write what `generate` of `transformers` does."""

import json

import pytest
import torch
import transformers
from testbed.helpers import the_error
from testbed.hf_models import make_llama, make_tiny, make_tokenizer
from tokenizers import processors

from launch import cli
from trainer.config.schema.model import HFModelConfig
from trainer.data import DataInfo
from trainer.data.text.tokenizers import HFTokenizer
from trainer.models import hf
from trainer.models.initial import materialise
from trainer.training.decoding import CachedDecoder, has_cache
from trainer.training.generation import TextGenerator

LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
ARCHITECTURES = {
    "gpt2": {},
    "gemma2": {"sliding_window": 4},
    "qwen3_5_text": LINEAR,
    "mamba": {},
    "rwkv": {"attention_hidden_size": 32},
    "mixtral": {"output_router_logits": True},
    "gpt_oss": {"sliding_window": 4},
    "deepseek_v3": {},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 8},
}
PROMPT = "box this lap"
NEW = 12


def make_multimodal(folder, kind):
    text = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if kind == "gemma3":
        text |= {"head_dim": 8, "sliding_window": 4}
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    else:
        text |= LINEAR
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)


@torch.no_grad()
@pytest.mark.parametrize("kind", [*ARCHITECTURES, "gemma3", "qwen3_5"])
def test_one_token_a_pass_gives_the_logits_of_generate(kind, tmp_path):
    if kind in ARCHITECTURES:
        make_tiny(tmp_path, kind, **ARCHITECTURES[kind])
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    else:
        make_multimodal(tmp_path, kind)
        theirs = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    theirs.config.output_router_logits = False
    expected = theirs.generate(
        torch.tensor([[5, 9, 11]]),
        **{"max_new_tokens": NEW, "do_sample": False, "eos_token_id": None},
        **{"output_logits": True, "return_dict_in_generate": True},
    )
    model = hf.build(HFModelConfig(path=str(tmp_path), context=8), DataInfo("", 64, shape=[8]))
    materialise(model, 0, torch.device("cpu"))
    lengths = []
    embedding = model.eval().get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    assert has_cache(model)
    decoder = CachedDecoder(model, torch.device("cpu"))
    tokens = expected.sequences[0].tolist()
    logits = [decoder(tokens[: 3 + new]) for new in range(NEW)]
    torch.testing.assert_close(torch.stack(logits), torch.cat(expected.logits))
    # LongRoPE starts again once, when the text outgrows its short frequencies.
    assert [n for n in lengths if n > 1] == ([3, 9] if kind == "phi3" else [3])


def recipe(model, data, *more):
    source = ("model=hf", f"model.path={model}", "model.context=8", f"data.path={data}")
    return (*source, "train.global_batch=4", "train.steps=2", "optimizer.lr=0.01", *more)


def sample(capsys, run, *arguments, prompt=PROMPT):
    capsys.readouterr()
    line = ["sample", str(run.path), f"--prompt={prompt}", f"--tokens={NEW}", "--json", *arguments]
    assert cli.main(line) == 0
    return json.loads(capsys.readouterr().out)["text"]


def exported(run):
    assert cli.main(["export", str(run.path)]) == 0
    autos = (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    return (auto.from_pretrained(run.path / "hf") for auto in autos)


def greedy(model, tokens, new=NEW):
    options = {"max_new_tokens": new, "do_sample": False, "use_cache": True}
    return model.generate(torch.tensor([tokens]), **options)[0].tolist()


def test_a_text_outgrows_the_context_and_then_the_models_positions(
    corpus, new_run, tmp_path, capsys
):
    options = {"max_position_embeddings": 12, "tie_word_embeddings": False}
    folder = make_llama(tmp_path / "base", corpus, "gpt2", **options)
    run = new_run().train(*recipe(folder, corpus, "model.lora_rank=2", "train.steps=1"))
    model, tokenizer = exported(run)
    tokens = tokenizer.encode(PROMPT)
    for _ in range(30):
        tokens += greedy(model, tokens[-12:], new=1)[-1:]
    assert len(set(tokens[12:])) > 3
    assert sample(capsys, run, "--temperature=0", "--tokens=30") == tokenizer.decode(tokens)


def test_a_run_on_chats_answers_in_the_template(corpus, new_run, tmp_path, capsys):
    folder = make_llama(tmp_path / "base", corpus)
    # Plain text opens with this token, which the template writes by itself.
    opening = make_tokenizer(corpus)
    opening.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    opening.save_pretrained(folder)
    question = [{"role": "user", "content": PROMPT}]
    chat = {"messages": [*question, {"role": "assistant", "content": "green flag"}]}
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps(chat)}\n" * 20)
    more = ("data=jsonl", "model.context=40", "train.steps=40", f"eval.prompts=[{PROMPT}]")
    run = new_run().train(*recipe(folder, tmp_path / "chats.jsonl", *more))
    assert run.events("sample")[-1]["text"] == "green flag"
    assert sample(capsys, run, "--temperature=0") == "green flag"
    written = opening.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    assert sample(capsys, run, "--temperature=0", prompt=written) == f"{written}green flag"
    model, _ = exported(run)
    plain = opening.decode(greedy(model, opening.encode(PROMPT))[1:]).removesuffix("</s>")
    assert sample(capsys, run, "--temperature=0", "--no-chat") == plain


def test_a_template_that_reads_only_parts_gets_the_prompt_as_one(corpus, tmp_path):
    library = make_tokenizer(corpus)
    library.chat_template = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}:"
    library.save_pretrained(tmp_path)
    info = DataInfo("", shape=[8], tokenizer=HFTokenizer(str(tmp_path)).state(), has_chats=True)
    assert TextGenerator(info, "run").encode(PROMPT) == library.encode(f"{PROMPT}:")


def test_a_chat_without_a_template_is_refused(corpus, new_run, tmp_path, capsys):
    folder = make_llama(tmp_path / "base", corpus)
    (folder / "chat_template.jinja").unlink()
    run = new_run().train(*recipe(folder, corpus))
    capsys.readouterr()
    assert cli.main(["sample", str(run.path), "--chat"]) == 2
    assert "has no chat template" in the_error(capsys)


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("gemma", "strategy=fsdp train.activation_checkpointing=true train.ema=0.5"),
        ("gemma", "strategy=fsdp strategy.tp=2"),
        ("gemma", "strategy=deepspeed strategy.zero=3 model.lora_rank=2"),
        ("mixtral", "strategy=fsdp strategy.ep=2"),
        soak("gemma", "strategy=ddp train.activation_checkpointing=selective"),
        soak("gemma", "strategy=deepspeed strategy.tp=2"),
        soak("gemma", "strategy=fsdp strategy.cp=2"),
        soak("qwen3_5_text", "strategy=fsdp"),
        soak("mamba", "strategy=fsdp"),
        soak("llama", "strategy=fsdp"),
        soak("llama", "strategy=fsdp strategy.tp=2"),
        soak("llama", "strategy=fsdp strategy.pp=2"),
        soak("llama", "strategy=deepspeed strategy.pp=2"),
    ],
)
def test_eval_prompts_draws_the_librarys_text_under_each_layout(
    kind, layout, corpus, new_run, tmp_path
):
    options = {"head_dim": 8, "tie_word_embeddings": False} | ARCHITECTURES.get(kind, {})
    folder = make_llama(tmp_path / "base", corpus, kind, **options)
    prompts = (f"eval.prompts=[{PROMPT},fuel]", f"eval.new_tokens={NEW}", "eval.every=1")
    run = new_run().train(*recipe(folder, corpus, *prompts, *layout.split()), ranks=2)
    model, tokenizer = exported(run)
    assert [event["step"] for event in run.events("sample")] == [1, 1, 2, 2]
    for event in run.events("sample")[2:]:
        tokens = tokenizer.encode(event["prompt"])
        generator = torch.Generator().manual_seed(0)
        for _ in range(NEW):
            best = model(torch.tensor([tokens])).logits[0, -1, : len(tokenizer)].double().topk(50)
            drawn = torch.multinomial((best.values / 0.8).softmax(0), 1, generator=generator)
            tokens += best.indices[drawn].tolist()
        assert event["text"] == tokenizer.decode(tokens).partition("</s>")[0]
