"""Models that see or hear train from records as `transformers` computes them, and export."""

import functools
import json
import shutil

import pytest
import soundfile
import torch
import transformers
from PIL import Image
from testbed.faults import kill_after
from testbed.helpers import Run, assert_identical, assert_same_curve, the_error
from testbed.media import (
    RATE,
    TRANSCRIBERS,
    auto_class,
    chats,
    make_model,
    their_batch,
    tone,
    turn,
    write,
)

from launch import cli

ONE_STEP = (
    *("train.steps=1", "train.clip=0", "schedule.warmup=0", "train.global_batch=6"),
    *("optimizer=sgd", "optimizer.momentum=0", "optimizer.lr=1", "optimizer.weight_decay=0"),
)
# Half of the records have no image. So some steps have none, and some have one on one rank only.
STEPS = ("train.steps=8", "train.global_batch=2", "optimizer.lr=1e-3", "eval.every=4")
slow = pytest.mark.slow


def speeches(folder):
    words = ["Box.", "Box, box.", "Stay out.", "Push", "Gap two.", "No"]
    for number in range(len(words)):
        clip = tone(300 + 200 * number, 0.2 + 0.1 * number)
        soundfile.write(folder / f"{number}.wav", clip, RATE, "FLOAT")
    return [{"audio": f"{number}.wav", "text": text} for number, text in enumerate(words)]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """For a kind of model: its folder, its records, and the overrides that train it on those."""

    @functools.cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        make_model(folder / "base", kind)
        media = "audio" if "audio" in kind else "image"
        records = speeches(folder) if kind in TRANSCRIBERS else chats(folder, media)
        file = write(folder / "d.jsonl", records)
        data = (f"data.path={file}", f"data.val_path={shutil.copy(file, folder / 'v.jsonl')}")
        model = ("model=hf", f"model.path={folder}/base", "model.context=200")
        return folder, records, (*model, "data=jsonl", *data)

    return make


def their_loss(kind, place, records, folder):
    """The model in `place`, with its own mean loss over the records, taken one at a time."""
    model = auto_class(kind).from_pretrained(place).train()
    processor = transformers.AutoProcessor.from_pretrained(place)
    total = count = 0
    for record in records:
        if kind in TRANSCRIBERS:
            clip, rate = soundfile.read(folder / record["audio"])
            batch = processor(clip, text=record["text"], sampling_rate=rate, return_tensors="pt")
            tokens = batch["labels"][0].tolist()
            # Whisper adds its first token itself, and the other tokenizer has no closing one.
            tokens = (
                tokens[1:] if kind == "whisper" else [*tokens, processor.tokenizer.eos_token_id]
            )
            batch["labels"] = torch.tensor([tokens])
        else:
            batch = their_batch(processor, record, folder)
        targets = int((batch["labels"] != -100).sum())
        total += model(**batch).loss * targets
        count += targets
    return model, total / count, count


@pytest.mark.parametrize(
    "kind", ["idefics3", "qwen2_vl", "whisper", "llava", "gemma3", "qwen2_audio", "moonshine"]
)
def test_a_step_and_its_export_are_those_of_transformers(kind, case, new_run):
    folder, records, recipe = case(kind)
    run = new_run().train(*recipe, *ONE_STEP)
    model, loss, count = their_loss(kind, folder / "base", records, folder)
    assert run.column("loss") == pytest.approx([loss.item()], abs=1e-5)
    loss.backward()
    # An audio encoder freezes its table of sines, and `from_pretrained` forgets that.
    for name, weight in auto_class(kind).from_config(model.config).named_parameters():
        if not weight.requires_grad:
            model.get_parameter(name).grad = None
    torch.optim.SGD(model.parameters(), lr=1).step()

    assert cli.main(["export", str(run.path)]) == 0
    tuned, loss, _ = their_loss(kind, run.path / "hf", records, folder)
    torch.testing.assert_close(tuned.state_dict(), model.state_dict(), atol=2e-5, rtol=1e-4)
    assert run.column("val_loss") == pytest.approx([loss.item()], abs=1e-5)
    assert run.column("val_count") == [count]


@pytest.fixture(scope="module")
def alone(case, tmp_path_factory):
    @functools.cache
    def run(kind, *more):
        return Run(tmp_path_factory.mktemp("alone") / "run").train(*case(kind)[2], *STEPS, *more)

    return run


ZERO_3 = ("strategy=deepspeed", "strategy.zero=3")


@pytest.mark.parametrize(
    ("kind", "layout", "ranks"),
    [
        ("idefics3", ("strategy=ddp",), 2),
        ("idefics3", ("strategy=fsdp",), 2),
        ("idefics3", ZERO_3, 2),
        ("whisper", ("strategy=fsdp",), 2),
        # The third rank has no record at all.
        pytest.param("qwen2_vl", ("strategy=fsdp",), 3, marks=slow),
        pytest.param("qwen2_vl", ZERO_3, 3, marks=slow),
        pytest.param("llava", ("strategy=deepspeed", "strategy.zero=2"), 2, marks=slow),
        pytest.param(
            "gemma3", ("strategy=ddp", "train.activation_checkpointing=true"), 3, marks=slow
        ),
        pytest.param("gemma3", ("strategy=fsdp", "strategy.tp=2"), 2, marks=slow),
        pytest.param("qwen2_vl", ("strategy=auto",), 2, marks=slow),
        pytest.param("qwen2_audio", ZERO_3, 2, marks=slow),
        pytest.param("whisper", ZERO_3, 3, marks=slow),
    ],
)
def test_ranks_with_and_without_media_keep_the_curve(kind, layout, ranks, case, alone, new_run):
    run = new_run().train(*case(kind)[2], *STEPS, *layout, ranks=ranks)
    assert_same_curve(run, alone(kind), 1e-4)


@slow
@pytest.mark.parametrize("layout", [("strategy=fsdp",), ZERO_3])
def test_a_frozen_tower_keeps_the_curve_too(layout, case, alone, new_run):
    lora = ("model.lora_rank=2", "model.lora_targets=[gate_proj]")
    run = new_run().train(*case("idefics3")[2], *STEPS, *lora, *layout, ranks=2)
    assert_same_curve(run, alone("idefics3", *lora), 1e-4)


def test_a_killed_run_resumes_exactly(case, alone, new_run, tmp_path):
    run = new_run().train(*case("idefics3")[2], *STEPS, *kill_after(5, tmp_path, rank=0))
    assert len(run.failures()) == len(run.events("resume")) == 1
    assert_identical(run, alone("idefics3"))


def test_both_exports_of_lora_have_the_runs_processor(case, new_run, capsys):
    folder, records, recipe = case("idefics3")
    changes = ("model.lora_rank=2", "data.processor.do_image_splitting=false")
    run = new_run().train(*recipe, *ONE_STEP, *changes)
    capsys.readouterr()
    assert cli.main(["eval", str(run.path), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    question = [turn("user", {"type": "image", "image": Image.open(folder / "0.image")}, "What?")]
    answers = []
    for name, flags in (("hf", []), ("adapter", ["--adapter"])):
        assert cli.main(["export", str(run.path), *flags]) == 0
        _, loss, _ = their_loss("idefics3", run.path / name, records, folder)
        assert scores["val_loss"] == pytest.approx(loss.item(), abs=1e-5)
        pipeline = transformers.pipeline("image-text-to-text", str(run.path / name))
        assert not pipeline.processor.image_processor.do_image_splitting
        answers += pipeline(text=question, max_new_tokens=4, return_full_text=False)
    assert answers[0]["generated_text"] == answers[1]["generated_text"]
    inputs = pipeline.processor.apply_chat_template(
        [turn("user", "What?")], add_generation_prompt=True, tokenize=True, return_tensors="pt"
    )
    spare = range(len(pipeline.processor.tokenizer), pipeline.model.lm_head.out_features)
    tokens = pipeline.model.generate(inputs, max_new_tokens=4, suppress_tokens=list(spare))
    answer = pipeline.processor.decode(tokens[0, inputs.shape[1] :]).removesuffix("</s>")
    capsys.readouterr()
    line = ["sample", str(run.path), "--prompt=What?", "--tokens=4", "--temperature=0"]
    assert cli.main(line) == 0
    assert capsys.readouterr().out == f"{answer}\n"


def test_whispers_exports_begin_as_its_transcripts_did(case, new_run):
    run = new_run().train(*case("whisper")[2], *ONE_STEP, "model.lora_rank=2")
    for name, flags in (("hf", []), ("adapter", ["--adapter"])):
        assert cli.main(["export", str(run.path), *flags]) == 0
        pipeline = transformers.pipeline("automatic-speech-recognition", str(run.path / name))
        begun = []
        pipeline.model.get_decoder().embed_tokens.register_forward_pre_hook(
            lambda _, inputs, begun=begun: begun.append(inputs[0][0])
        )
        pipeline(tone(300), generate_kwargs={"max_new_tokens": 1})
        assert pipeline.tokenizer.decode(begun[0]) == "<|startoftranscript|><|notimestamps|>"


def test_a_transcriber_can_be_planned(case, capsys):
    assert cli.main(["plan", *case("whisper")[2]]) == 0
    assert "12,160 parameters" in capsys.readouterr().out


def test_a_worker_names_an_image_that_is_cut_short(case, new_run, tmp_path, capsys):
    records = chats(tmp_path)
    (tmp_path / "3.image").write_bytes((tmp_path / "3.image").read_bytes()[:200])
    file = write(tmp_path / "d.jsonl", records)
    new_run().train(*case("llava")[2], f"data.path={file}", *ONE_STEP, code=2)
    assert f"{file}, line 6: the image {tmp_path}/3.image is broken" in the_error(capsys)


def tune_across_a_kill(run, tmp_path, records, *more):
    """One command, under which the rank is killed once. Returns the folder of its export."""
    file = write(tmp_path / "d.jsonl", records)
    data = ("data=jsonl", f"data.path={file}", "data.val_fraction=0", "train.global_batch=2")
    kill = (*kill_after(3, tmp_path, rank=0), "checkpoint.every=2", "schedule.warmup=0")
    run.train("model=hf", *data, *kill, *more)
    assert len(run.failures()) == len(run.events("resume")) == 1
    assert cli.main(["export", str(run.path)]) == 0
    return str(run.path / "hf")


@pytest.mark.soak
def test_smolvlm_learns_to_name_two_flags(new_run, tmp_path):
    meanings = {"red": "Session stopped.", "blue": "Let him pass."}
    for colour in meanings:
        Image.new("RGB", (96, 64), colour).save(tmp_path / f"{colour}.png")
    records = [
        {"images": [f"{colour}.png"], "prompt": "This flag?", "completion": meaning}
        for colour, meaning in meanings.items()
    ]
    model = ("model.path=HuggingFaceTB/SmolVLM-256M-Instruct", "model.lora_rank=8")
    more = ("data.processor.do_image_splitting=false", "train.steps=12", "optimizer.lr=1e-3")
    export = tune_across_a_kill(new_run(), tmp_path, records, *model, *more)
    pipeline = transformers.pipeline("image-text-to-text", export)
    for colour, meaning in meanings.items():
        question = turn("user", {"type": "image", "path": f"{tmp_path}/{colour}.png"}, "This flag?")
        (answer,) = pipeline(text=[question], max_new_tokens=12, return_full_text=False)
        assert answer["generated_text"].strip() == meaning


@pytest.mark.soak
@pytest.mark.parametrize(
    "keys", [(), ("data.processor.language=en", "data.processor.task=transcribe")]
)
def test_whisper_learns_to_transcribe_two_tones(keys, new_run, tmp_path):
    meanings = {300: "Box this lap.", 2000: "Stay out."}
    for pitch in meanings:
        soundfile.write(tmp_path / f"{pitch}.mp3", tone(pitch, 2, 44_100), 44_100)
    records = [{"audio": f"{pitch}.mp3", "text": text} for pitch, text in meanings.items()]
    more = (
        "model.path=openai/whisper-tiny",
        "optimizer.lr=1e-4",
        f"train.steps={16 if keys else 48}",
    )
    export = tune_across_a_kill(new_run(), tmp_path, records, *keys, *more)
    pipeline = transformers.pipeline("automatic-speech-recognition", export)
    for pitch, meaning in meanings.items():
        assert pipeline(tone(pitch, 2))["text"].strip() == meaning
