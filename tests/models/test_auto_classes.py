"""Encoders, classifiers and sequence-to-sequence models train as `transformers` computes them."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from testbed.helpers import assert_same_curve, the_error
from testbed.hf_models import make_tiny

from launch import cli
from trainer.config.compose import compose
from trainer.data.formats import registry

SEQUENCES = "AutoModelForSequenceClassification"
TOKENS = "AutoModelForTokenClassification"
MASKED = "AutoModelForMaskedLM"
SEQ2SEQ = "AutoModelForSeq2SeqLM"
IMAGES = "AutoModelForImageClassification"
WORDS = ["box", "this", "lap", "tyres", "boxs", "laps"]
ONE_STEP = (
    *("train.steps=1", "train.clip=0", "schedule.warmup=0", "train.global_batch=9"),
    *("optimizer=sgd", "optimizer.momentum=0", "optimizer.lr=1"),
)
slow = pytest.mark.slow


def make_model(folder, kind, auto, **options):
    vocabulary = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]", "##s", *WORDS[:4]]
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(vocabulary)})
    tokenizer.save_pretrained(make_tiny(folder, kind, auto, **options))
    return folder, tokenizer


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def texts(seed):
    draw = np.random.default_rng(seed)
    return [" ".join(draw.choice(WORDS, draw.integers(1, 8))) for _ in range(9)]


def recipe(folder, file, *more):
    model = ("model=hf", f"model.path={folder}", "model.context=40", "model.dropout=0")
    val = shutil.copy(file, file.with_name("copy.jsonl"))
    return [*model, "data=jsonl", f"data.path={file}", f"data.val_path={val}", *more]


def case(auto, tokenizer):
    """Records, and the batch that the library's own tokenizer and collator make of them."""
    first, second = texts(0), texts(1)
    if auto == SEQUENCES:
        records = [
            {"premise": a, "hypothesis": b, "label": n % 2}
            for n, (a, b) in enumerate(zip(first, second, strict=True))
        ]
        batch = tokenizer(first, second, padding=True, return_tensors="pt")
        return records, dict(batch, labels=torch.arange(9) % 2)
    if auto == SEQ2SEQ:
        records = [{"prompt": a, "response": b} for a, b in zip(first, second, strict=True)]
        rows = [
            tokenizer(a, text_target=b, return_token_type_ids=False)
            for a, b in zip(first, second, strict=True)
        ]
        return records, dict(transformers.DataCollatorForSeq2Seq(tokenizer)(rows))
    if auto == MASKED:
        rows = [dict(tokenizer(text)) for text in first]
        records = [
            row
            | {
                "input_ids": [1, 3, *row["input_ids"][2:]],
                "labels": [-100, row["input_ids"][1]] + [-100] * len(row["input_ids"][2:]),
            }
            for row in rows
        ]
        return records, dict(transformers.DataCollatorForTokenClassification(tokenizer)(records))
    records = [
        {"tokens": text.split(), "ner_tags": [len(w) % 2 for w in text.split()]} for text in first
    ]
    rows = []
    for record in records:
        pieces = [tokenizer.tokenize(word) for word in record["tokens"]]
        labels = [
            [tag] + [-100] * (len(p) - 1) for tag, p in zip(record["ner_tags"], pieces, strict=True)
        ]
        row = tokenizer(record["tokens"], is_split_into_words=True)
        rows.append(dict(row, labels=[-100, *(x for some in labels for x in some), -100]))
    return records, dict(transformers.DataCollatorForTokenClassification(tokenizer)(rows))


def assert_as_transformers(run, auto, folder, batch):
    model = getattr(transformers, auto).from_pretrained(folder)
    loss = model(**batch).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert run.column("loss") == pytest.approx([loss.item()], abs=1e-5)
    assert run.column("val_count") == [int((batch["labels"] != -100).sum())]
    assert cli.main(["export", str(run.path)]) == 0
    exported, report = getattr(transformers, auto).from_pretrained(
        run.path / "hf", output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=2e-5, rtol=1e-4)
    assert run.column("val_loss") == pytest.approx([exported(**batch).loss.item()], rel=1e-4)


T5 = {"d_ff": 48, "d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0}
BART = {
    "decoder_layers": 1,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
}


@pytest.mark.parametrize(
    ("kind", "auto", "layout"),
    [
        ("bert", SEQUENCES, "ddp"),
        pytest.param("bert", TOKENS, "fsdp", marks=slow),
        pytest.param("bert", MASKED, "deepspeed strategy.zero=3", marks=slow),
        pytest.param("t5", SEQ2SEQ, "fsdp", marks=slow),
        pytest.param("bart", SEQ2SEQ, "deepspeed strategy.zero=3", marks=slow),
        pytest.param("llama", SEQUENCES, "fsdp strategy.tp=2", marks=slow),
    ],
)
def test_loss_gradients_and_export_are_the_librarys(kind, auto, layout, new_run, tmp_path):
    options = {"t5": T5, "bart": BART}.get(kind, {})
    folder, tokenizer = make_model(tmp_path / "model", kind, auto, **options)
    records, batch = case(auto, tokenizer)
    overrides = recipe(folder, write(tmp_path / "d.jsonl", records), *ONE_STEP)
    run = new_run().train(*overrides, *f"strategy={layout}".split(), ranks=1 + (layout != "ddp"))
    if kind == "llama":
        del batch["token_type_ids"]
    assert_as_transformers(run, auto, folder, batch)


@slow
def test_an_image_classifier(new_run, tmp_path):
    folder = make_tiny(tmp_path / "model", "vit", IMAGES, image_size=8, patch_size=4)
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(folder)
    pixels = np.random.default_rng(0).integers(0, 256, (9, 8, 8, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        (place := tmp_path / "images" / ("dry", "wet")[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(image).save(place / f"{number}.png")
    data = ("data=images", f"data.path={tmp_path}/images", f"data.val_path={tmp_path}/images")
    run = new_run().train(
        "model=hf", f"model.path={folder}", *data, *ONE_STEP, "strategy=fsdp", ranks=2
    )
    assert cli.main(["export", str(run.path)]) == 0
    processor = transformers.AutoImageProcessor.from_pretrained(run.path / "hf")
    batch = dict(processor(list(pixels), return_tensors="pt"), labels=torch.arange(9) % 2)
    assert_as_transformers(run, IMAGES, folder, batch)
    assert transformers.AutoConfig.from_pretrained(run.path / "hf").id2label == {0: "dry", 1: "wet"}


@pytest.mark.parametrize(
    "base",
    [
        pytest.param("roberta", marks=slow),
        pytest.param("google-bert/bert-base-uncased", marks=pytest.mark.soak),
    ],
)
def test_a_new_head_with_named_classes_and_lora(base, new_run, tmp_path, capsys):
    if "/" not in base:
        base, _ = make_model(tmp_path / "model", base, MASKED)
    names = ["soft", "hard", "medium"] * 3
    records = [{"text": text, "label": name} for text, name in zip(texts(0), names, strict=True)]
    overrides = recipe(base, write(tmp_path / "d.jsonl", records), f"model.auto_class={SEQUENCES}")
    overrides += ["model.lora_rank=2", "train.steps=3", "train.global_batch=4", "schedule.warmup=0"]
    run = new_run().train(*overrides, "strategy=fsdp", "train.stop_at=1", ranks=2).train(*overrides)
    assert "has no weights for classifier." in run.log()
    assert run.column("loss") == pytest.approx(new_run().train(*overrides).column("loss"), abs=1e-4)
    assert (
        cli.main(["export", str(run.path)]) == cli.main(["export", str(run.path), "--adapter"]) == 0
    )
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    merged = load(run.path / "hf")
    adapted = peft.PeftModel.from_pretrained(load(base, num_labels=3), run.path / "adapter")
    assert all(
        "embeddings" not in key for key in load_file(run.path / "adapter/adapter_model.safetensors")
    )
    batch = transformers.AutoTokenizer.from_pretrained(run.path / "hf")(
        texts(0), padding=True, return_tensors="pt"
    )
    labels = torch.tensor([merged.config.label2id[name] for name in names])
    for model in (merged, adapted):
        assert model(**batch, labels=labels).loss.item() == pytest.approx(
            run.column("val_loss")[-1], abs=1e-4
        )

    # Data that lacks a class keeps the run's numbers, and a class that is new is refused.
    other = write(tmp_path / "other.jsonl", records[::3])
    capsys.readouterr()
    assert cli.main(["eval", str(run.path), f"data.val_path={other}", "--json"]) == 0
    expected = merged(**{key: value[::3] for key, value in batch.items()}, labels=labels[::3]).loss
    assert json.loads(capsys.readouterr().out)["val_loss"] == pytest.approx(
        expected.item(), abs=1e-4
    )
    write(other, [{"text": "box", "label": "wet"}])
    assert cli.main(["eval", str(run.path), f"data.val_path={other}"]) == 2
    assert "the class wet, which the model lacks" in the_error(capsys)


def test_words_get_the_tokens_of_running_text_and_whole_scores_stay_scores(tiny_llama, tmp_path):
    def first_batch(auto, records):
        file = write(tmp_path / f"{auto}.jsonl", records)
        train = registry.load(compose(recipe(tiny_llama, file, f"model.auto_class={auto}"))).train
        return train.trimmed(np.arange(len(records)), 0, np.arange(len(records)))

    inputs, targets = first_batch(TOKENS, [{"tokens": ["box", "this"], "tags": ["B", "O"]}])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    assert inputs["input_ids"].tolist() == [tokenizer("box this")["input_ids"]]
    assert targets[targets != -100].tolist() == [0, 1]
    _, targets = first_batch(SEQUENCES, [{"text": "box", "label": x} for x in (5, 0.5, -1)])
    assert targets.tolist() == [[5.0], [0.5], [-1.0]]


@slow
@pytest.mark.parametrize("form", ["jsonl", "text"])
def test_masks_are_drawn_alike_on_any_ranks(form, new_run, tmp_path):
    folder, _ = make_model(tmp_path / "model", "bert", MASKED)
    lines = [text for seed in range(40) for text in texts(seed)]
    file = write(tmp_path / "d.jsonl", [{"text": text} for text in lines])
    if form == "text":
        file.write_text("\n".join(lines))
    overrides = recipe(folder, file, f"data={form}", "train.steps=3")
    assert_same_curve(
        new_run().train(*overrides, "train.micro_batch=3", ranks=2), new_run().train(*overrides)
    )
    train = registry.load(compose(overrides)).train
    inputs, targets = train.batch(np.arange(len(train)), 0, 0)
    predicted = targets != -100
    assert predicted.sum() / (inputs["input_ids"] > 2).sum() == pytest.approx(0.15, abs=0.03)
    assert (inputs["input_ids"][predicted] == 3).float().mean() == pytest.approx(0.8, abs=0.08)


@pytest.mark.parametrize(
    ("kind", "auto", "record", "override", "message"),
    [
        ("bert", MASKED, {"text": "box", "label": 1}, "", f"set model.auto_class to {SEQUENCES}"),
        ("llama", "AutoModelForCausalLM", {"input_ids": [6, 7], "labels": 1}, "", SEQUENCES),
        ("bert", SEQUENCES, {"text": "box", "label": -1}, "", "line 1: the field label has -1"),
        ("bert", SEQUENCES, {"review": "box", "label": 1}, "", "data.text and data.label"),
        ("bert", SEQUENCES, {"text": "box", "label": 1}, "data.packing=whole", "for causal"),
        ("bert", TOKENS, {"tokens": [], "tags": []}, "", "it has no tokens"),
        ("roberta", MASKED, {"text": "box"}, "model.context=64", "this model's 63 positions"),
        ("bert", TOKENS, {"tokens": ["box"], "tags": [1, 0]}, "", "must be equally many"),
        ("bert", TOKENS, {}, "model.auto_class=AutoModelForTokenClasification", "did you mean"),
        ("bert", TOKENS, {}, f"model.auto_class={IMAGES}", f"no {IMAGES} for a bert model"),
    ],
)
def test_what_does_not_fit_gets_one_message(
    kind, auto, record, override, message, tmp_path, capsys
):
    folder, _ = make_model(tmp_path / "model", kind, auto)
    capsys.readouterr()
    overrides = recipe(folder, write(tmp_path / "d.jsonl", [record]), *override.split())
    assert cli.main(["prepare", *overrides]) == 2
    assert message in the_error(capsys)
