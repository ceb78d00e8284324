"""An export, loaded in the ordinary way, gives from raw inputs the outputs that its run gives."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from testbed.helpers import DEFAULTS, the_error
from testbed.hf_models import make_tiny
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import trainer
from launch import cli
from trainer.config.compose import compose
from trainer.data.formats import registry

WORDS = ["<pad>", "<s>", "</s>", "<unk>", "<turn>", "<over>", "box", "this", "lap", "soft"]
WORDS += ["hard", "wet", "user", "assistant"]
TEMPLATE = (
    "{% for m in messages %}<turn> {{ m.role }} {{ m.content }} <over> {% endfor %}"
    "{% if add_generation_prompt %}<turn> assistant {% endif %}"
)
TEXTS = ["box this lap", "lap", "this box", "box box this lap"]
ANSWERS = ["soft", "hard wet", "wet", "soft hard"]
SEQUENCES = "model.auto_class=AutoModelForSequenceClassification"
BART = {"decoder_layers": 1, "decoder_attention_heads": 4}
BART |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
MOBILEVIT = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [4] * 7, "expand_ratio": 1.0}
LORA = ("model.lora_rank=2",)


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_tokenizer(folder, wraps=False, words=WORDS, **options):
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if wraps:
        ends = [("<s>", 1), ("</s>", 2)]
        core.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    usual = {"eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, extra_special_tokens=["<turn>", "<over>"], **usual | options
    ).save_pretrained(folder)


def make_base(kind, auto="AutoModelForCausalLM", tokenizer=None, **options):
    make_tiny(Path("base"), kind, auto, **{"vocab_size": len(WORDS)} | options)
    save_tokenizer("base", **{"wraps": auto != "AutoModelForCausalLM"} | (tokenizer or {}))


def pairs():
    return [{"prompt": f"{a} ", "response": b} for a, b in zip(TEXTS, ANSWERS, strict=True)]


def train(records, *more):
    """The run's own model, and its records as the run has fed them to that."""
    data = ()
    if records:
        Path("d.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        data = ("data=jsonl", "data.path=d.jsonl", "data.val_fraction=0")
    overrides = ["model=hf", "model.path=base", "model.context=16", *data, "run.dir=run"]
    overrides += ["train.steps=2", "train.global_batch=4", "optimizer.lr=2e-2", "eval.every=0"]
    overrides += ["schedule.warmup=0", *DEFAULTS, *more]
    model = trainer.train(*overrides).model
    return model, registry.load(compose(overrides)).train.batch(np.arange(4), 0, 0)[0]


def exports(*overrides):
    """The merged folder, and the adapter's."""
    assert cli.main(["export", "run", *overrides]) == 0
    assert cli.main(["export", "run", "--adapter", *overrides]) == 0
    return "./run/hf", "./run/adapter"  # So that no library takes them for names on the hub.


@torch.no_grad()
def assert_same_logits(own, inputs, loaded, folder):
    """On each text's own tokens. A causal run's samples go on behind those."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for text, row in zip(TEXTS, own(inputs), strict=True):
        logits = loaded(**tokenizer(text, return_tensors="pt")).logits[0]
        torch.testing.assert_close(logits, row[: len(logits)], atol=1e-4, rtol=1e-4)


def qwen_3_5():
    text = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {"layer_types": ["full_attention"], "num_attention_heads": 2, "head_dim": 32}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text | {"num_key_value_heads": 2, "eos_token_id": 256},
        vision_config=vision | {"out_hidden_size": 32, "num_position_embeddings": 4},
    )
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained("base")
    # For this architecture, `AutoTokenizer` allows no other class.
    letters = {letter: n for n, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    transformers.Qwen3_5Tokenizer(vocab=letters, merges=[]).save_pretrained("base")


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("llama", ["model.options.rope_parameters.rope_theta=3.0"]),
        ("gpt2", []),
        ("qwen3_moe", []),
        ("qwen2_moe", ["model.lora_targets=[gate_proj,up_proj]"]),
        ("gpt_oss", []),
        ("qwen3_5", ["model.context=32", "model.dropout=0.1"]),
    ],
)
def test_a_causal_model(kind, more, capsys):
    all_experts = {"num_experts_per_tok": 4} if kind.endswith(("moe", "oss")) else {}
    qwen_3_5() if kind == "qwen3_5" else make_base(kind, **all_experts)
    own, inputs = train(pairs(), *LORA, *more)
    capsys.readouterr()
    merged, adapter = exports("--json")
    for line in map(json.loads, capsys.readouterr().out.splitlines()):
        assert line["tensors"] == len(load_file(line["path"]))
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("base", merged))
    assert before.keys() == after.keys()
    if experts := [key for key in before if ".experts." in key and "bias" not in key]:
        changed = {key for key in experts if not before[key].equal(after[key])}
        assert changed == {key for key in experts if not (more and "down_proj" in key)}
    if kind == "qwen3_5":
        settings = transformers.AutoConfig.from_pretrained(merged)
        assert settings.text_config.attention_dropout == 0.1
        assert any(".visual." in key for key in after)
    loaded = transformers.pipeline("text-generation", merged).model
    assert_same_logits(own, inputs, loaded, merged)
    assert_same_logits(own, inputs, peft.AutoPeftModelForCausalLM.from_pretrained(adapter), adapter)
    # An adapter names its base itself, unless the run has changed that one's settings.
    named = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
    assert Path(named).samefile("base") == (kind != "llama")


def test_the_default_adapters_of_a_mixture_are_those_of_pefts_all_linear():
    make_base("qwen3_moe")
    train(pairs(), *LORA)
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear"))
    ours = load_file(f"{exports()[1]}/adapter_model.safetensors")
    expected = {key: value.shape for key, value in peft.get_peft_model_state_dict(theirs).items()}
    assert {key: value.shape for key, value in ours.items()} == expected


def test_a_chat_model_stops_at_the_end_of_its_turn(capsys):
    make_base("llama", initializer_range=0.5)
    save_tokenizer("chat", chat_template=TEMPLATE)
    question = [{"role": "user", "content": "box"}]
    chats = [{"messages": [*question, {"role": "assistant", "content": "soft"}]}] * 4
    train(chats, *LORA, "data.tokenizer=chat", "train.steps=20")
    merged, adapter = exports()
    for folder in (merged, adapter):
        generate = transformers.pipeline("text-generation", folder)
        (answer,) = generate(question, do_sample=False, max_new_tokens=8, return_tensors=True)
        assert [WORDS[token] for token in answer["generated_token_ids"][6:]] == ["soft", "<over>"]
    prompt = torch.tensor([answer["generated_token_ids"][:6]])
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    assert adapted.generate(prompt, max_new_tokens=8).tolist() == [answer["generated_token_ids"]]
    capsys.readouterr()
    text = "<turn> user box <over> <turn> assistant"
    assert cli.main(["sample", "run", f"--prompt={text}", "--temperature=0"]) == 0
    assert capsys.readouterr().out == f"{text} soft\n"


@pytest.mark.parametrize("name", ["byte", "char"])
def test_a_built_in_tokenizer_goes_with_the_model(name):
    make_base("llama", vocab_size=256)
    Path("d.txt").write_text("café au lait\n" * 9, encoding="utf-8")
    _, inputs = train(None, "data.path=d.txt", f"data.tokenizer={name}", "data.val_fraction=0")
    assert cli.main(["export", "run"]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/hf")
    tokens = tokenizer("café au lait\ncafé")["input_ids"]
    assert tokens[:16] == inputs[0].tolist()
    assert tokenizer.decode(tokens) == "café au lait\ncafé"
    assert transformers.GenerationConfig.from_pretrained("run/hf").eos_token_id is None


@torch.no_grad()
def test_bart_trains_whole_and_drops_no_layers():
    make_base("bart", "AutoModelForSeq2SeqLM", **BART)
    with torch.enable_grad():
        own, inputs = train(pairs(), *LORA, "model.dropout=0.2")
    merged, adapter = exports()
    settings = transformers.AutoConfig.from_pretrained(merged)
    assert (settings.dropout, settings.attention_dropout) == (0.2, 0.2)
    assert (settings.encoder_layerdrop, settings.decoder_layerdrop) == (0, 0)
    expected = own(**inputs)
    for folder, auto in (
        (merged, transformers.AutoModelForSeq2SeqLM),
        (adapter, peft.AutoPeftModelForSeq2SeqLM),
    ):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        for text, answer, row in zip(TEXTS, ANSWERS, expected, strict=True):
            batch = tokenizer(text, text_target=answer, return_tensors="pt")
            logits = auto.from_pretrained(folder)(**batch).logits[0]
            torch.testing.assert_close(logits, row[: len(logits)], atol=1e-4, rtol=1e-4)


def assert_same_scores(task, raw, expected, names, auto):
    """Both pipelines give the `expected` scores under these `names`, and so does peft's model."""
    merged, adapter = exports()
    adapted = auto.from_pretrained(adapter)
    pipelines = [transformers.pipeline(task, folder) for folder in (merged, adapter)]
    parts = {part: getattr(pipelines[1], part) for part in ("tokenizer", "image_processor")}
    pipelines.append(transformers.pipeline(task, adapted, **parts))
    for classify in pipelines:
        for found, row in zip(classify(raw, top_k=9, batch_size=4), expected, strict=True):
            scores = {one["label"]: one["score"] for one in found}
            assert scores == pytest.approx(dict(zip(names, row.tolist(), strict=True)), abs=1e-4)


def own_loss(outputs, targets):
    return torch.nn.functional.binary_cross_entropy_with_logits(outputs, targets, reduction="sum")


TAGS = [[1, 1, 0], [0, 1, 0], [0, 0, 0], [1, 0, 1]]
NUMBERED = ["LABEL_0", "LABEL_1", "LABEL_2"]
SINGLE = (["soft", "hard", "wet", "soft"], None, ["hard", "soft", "wet"], lambda x: x.softmax(1))


@pytest.mark.parametrize(
    ("kind", "labels", "loss", "names", "score"),
    [
        ("bert", *SINGLE),
        ("gpt2", *SINGLE),
        ("bert", TAGS, "torch.nn.BCEWithLogitsLoss", NUMBERED, torch.sigmoid),
        ("roberta", TAGS, None, NUMBERED, torch.sigmoid),
        ("roberta", TAGS, f"{__name__}.own_loss", NUMBERED, torch.sigmoid),
        ("bert", [0.5, 3.0, -1.0, 2.5], None, NUMBERED[:1], torch.clone),
        ("distilbert", [0.5, 3.0, -1.0, 2.5], "torch.nn.MSELoss", NUMBERED[:1], torch.clone),
    ],
)
def test_a_text_classifier(kind, labels, loss, names, score):
    if kind == "gpt2":  # Neither it nor its tokenizer knows a padding token.
        tokenizer = {"pad_token": None, "padding_side": "left"}
        make_base(kind, tokenizer=tokenizer, pad_token_id=None)
    elif kind == "roberta":  # It has a head for two exclusive classes.
        problem = {"problem_type": "single_label_classification"}
        make_base(kind, "AutoModelForSequenceClassification", **problem)
    else:
        make_base(kind, "AutoModelForMaskedLM")
    records = [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]
    own, inputs = train(records, *LORA, SEQUENCES, *([f"task._target_={loss}"] if loss else []))
    auto = peft.AutoPeftModelForSequenceClassification
    assert_same_scores("text-classification", TEXTS, score(own(**inputs)), names, auto)


@pytest.mark.parametrize("kind", ["vit", "mobilevit"])
def test_an_image_classifier_with_other_pixels_and_other_classes(kind):
    """MobileViT has batch norms, and its own processor swaps the colours."""
    sizes = {"vit": {"image_size": 8, "patch_size": 4}, "mobilevit": MOBILEVIT}[kind]
    make_tiny(Path("base"), kind, "AutoModelForImageClassification", num_labels=5, **sizes)
    processor = (
        transformers.ViTImageProcessor if kind == "vit" else transformers.MobileViTImageProcessor
    )
    processor().save_pretrained("base")
    pixels = np.random.default_rng(0).integers(0, 256, (4, 12, 20, 3), dtype=np.uint8)
    files = [f"images/{name}/{n}.png" for n, name in enumerate(("dry", "dry", "wet", "wet"))]
    for file, image in zip(files, pixels, strict=True):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
    data = ("data=images", "data.path=images", "data.val_path=images", "data.image_size=8")
    own_pixels = ("data.mean=0.2", "data.std=0.1", f"data.ignore_processor={kind != 'vit'}")
    own, inputs = train(None, *LORA, *data, *own_pixels)
    expected = own(inputs).softmax(1)
    assert_same_scores("image-classification", files, expected, ["dry", "wet"], peft.AutoPeftModel)


def test_a_timm_classifier_whose_processor_lies_in_its_config():
    pixels = {"input_size": [3, 16, 16], "mean": [0.1, 0.2, 0.3], "crop_pct": 0.9}
    settings = {"architecture": "test_resnet", "num_classes": 5, "pretrained_cfg": pixels}
    model = transformers.TimmWrapperForImageClassification
    model(transformers.TimmWrapperConfig.from_dict(settings)).save_pretrained("base")
    files = [f"images/{name}/{n}.png" for n, name in enumerate(("dry", "dry", "wet", "wet"))]
    images = np.random.default_rng(0).integers(0, 256, (4, 30, 40, 3), dtype=np.uint8)
    for file, image in zip(files, images, strict=True):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
    data = ("data=images", "data.path=images", "data.val_path=images")
    own, inputs = train(None, *data, "data.image_size=24", "data.mean=0.4")
    assert cli.main(["export", "run"]) == 0
    found = transformers.pipeline("image-classification", "./run/hf")(files)
    scores = [{one["label"]: one["score"] for one in labels}["wet"] for labels in found]
    assert scores == pytest.approx(own(inputs).softmax(1)[:, 1].tolist(), abs=1e-4)


def test_a_token_classifier():
    make_base("bert", "AutoModelForMaskedLM")
    records = [{"tokens": text.split(), "tags": text.upper().split()} for text in TEXTS]
    own, inputs = train(records, *LORA, "model.auto_class=AutoModelForTokenClassification")
    best = own(**inputs).softmax(2)[0, 1:4].max(1)
    for folder in exports():
        found = transformers.pipeline("token-classification", folder)(TEXTS[0])
        assert [one["entity"] for one in found] == [["BOX", "LAP", "THIS"][n] for n in best.indices]
        assert [one["score"] for one in found] == pytest.approx(best.values.tolist(), abs=1e-4)


def test_a_masked_model():
    make_base("bert", "AutoModelForMaskedLM", tokenizer={"mask_token": "<unk>"})
    own, _ = train([{"text": " ".join(TEXTS)}] * 4, *LORA)
    expected = own(input_ids=torch.tensor([[1, 6, 3, 2]]))[0, 2].softmax(0).max().item()
    merged, adapter = exports()
    for model in (merged, adapter, peft.AutoPeftModel.from_pretrained(adapter)):
        fill = transformers.pipeline("fill-mask", model, tokenizer=adapter)
        assert fill("box <unk>")[0]["score"] == pytest.approx(expected, abs=1e-4)


SOUNDS = np.random.default_rng(0).normal(size=(4, 16000)).astype(np.float32)


def speech():
    features = transformers.AutoFeatureExtractor.from_pretrained("base")
    heard = features(list(SOUNDS), sampling_rate=16000, return_tensors="pt").input_features
    return [{"input_features": one, "labels": torch.tensor([6, 7, 2])} for one in heard]


def test_whisper_learns_from_a_data_set_and_says_that_records_need_audio(capsys):
    sizes = BART | {"decoder_start_token_id": 1, "max_source_positions": 50}
    make_base("whisper", "AutoModelForSpeechSeq2Seq", **sizes)
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained("base")
    own, inputs = train(None, *LORA, f"data._target_={__name__}.speech")
    start = {"decoder_input_ids": torch.tensor([[1, 6]] * 4)}
    merged, adapter = exports()
    for folder, auto in (
        (merged, transformers.AutoModelForSpeechSeq2Seq),
        (adapter, peft.AutoPeftModel),
    ):
        assert transformers.AutoTokenizer.from_pretrained(folder).decode([6, 7]) == "box this"
        processor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        heard = processor(list(SOUNDS), sampling_rate=16000, return_tensors="pt")
        logits = auto.from_pretrained(folder)(**heard, **start).logits
        torch.testing.assert_close(logits, own(**inputs, **start), atol=1e-4, rtol=1e-4)
    Path("d.jsonl").write_text(json.dumps(pairs()[0]))
    capsys.readouterr()
    assert (
        cli.main(["prepare", "model=hf", "model.path=base", "data=jsonl", "data.path=d.jsonl"]) == 2
    )
    assert "it needs one clip in the field audio" in the_error(capsys)


def answer(capsys, *arguments):
    capsys.readouterr()
    assert cli.main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("tokenizer", [None, "words/tokenizer.json"])
def test_a_fully_tuned_run_needs_nothing_outside_itself(tokenizer, capsys):
    make_base("llama", tie_word_embeddings=True)
    save_tokenizer("words", words=WORDS[::-1])
    weights = load_file("base/model.safetensors")
    head = {"lm_head.weight": weights["model.embed_tokens.weight"] * 2}  # It is not tied after all.
    save_file(weights | head, "base/model.safetensors", {"format": "pt"})
    Path("base/credentials.json").write_text("{}")
    own, inputs = train(pairs(), f"data.tokenizer={tokenizer or 'null'}")
    commands = [["sample", "--prompt=box", "--tokens=5"], ["eval", "data.val_fraction=0.5"]]
    before = [answer(capsys, name, "run", *rest) for name, *rest in commands]
    for folder in ("base", "words"):
        shutil.rmtree(folder)
    assert not list(Path("run").rename("moved").rglob("credentials.json"))
    assert [answer(capsys, name, "moved", *rest) for name, *rest in commands] == before
    for place in ("moved", "moved/checkpoints/step_00000002"):
        folder = Path(answer(capsys, "export", place)["path"]).parent
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert_same_logits(own, inputs, loaded, folder)


def test_export_and_sample_take_a_moved_base(capsys):
    make_base("llama")
    own, inputs = train(pairs(), *LORA)
    sample = ["sample", "run", "--prompt=box", "--tokens=5"]
    before = answer(capsys, *sample)
    Path("base").rename("moved")
    make_tiny(Path("other"), "llama", vocab_size=len(WORDS), initializer_range=0.2)
    save_tokenizer("other")
    capsys.readouterr()
    for command in (sample, ["export", "run"], ["export", "run", "--adapter"]):
        assert cli.main([*command, "model.path=./base"]) == 2
        assert "give its new place in model.path" in the_error(capsys)
        assert cli.main([*command, "model.path=other"]) == 2
        assert "not those that they were trained on" in the_error(capsys)
    assert cli.main(["export", "run", "model.lora_rank=3"]) == 2
    assert "it takes model.path" in the_error(capsys)
    assert answer(capsys, *sample, "model.path=moved") == before
    merged, adapter = exports("model.path=moved")
    assert_same_logits(
        own, inputs, transformers.AutoModelForCausalLM.from_pretrained(merged), merged
    )
    assert_same_logits(own, inputs, peft.AutoPeftModelForCausalLM.from_pretrained(adapter), adapter)
