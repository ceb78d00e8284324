"""Records with images or audio become what the model's own processor makes of them."""

import base64
import functools
import shutil

import datasets
import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from testbed.helpers import the_error
from testbed.media import RATE, chats, make_model, picture, their_batch, tone, turn, write

from launch import cli
from trainer.config.compose import compose
from trainer.data.formats import registry
from trainer.utils.errors import InputError, Stale

IMAGE = {"type": "image"}
ANSWER = turn("assistant", "A car.")
PLAIN = [{"role": "user", "content": "What?"}, {"role": "assistant", "content": "A car."}]
SOUND = {"messages": PLAIN, "image": "0.image"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    make = functools.cache(lambda kind: make_model(tmp_path_factory.mktemp(kind), kind))
    make("llava")  # The first imports write to standard error, which tests read.
    return make


def recipe(folder, path, *more):
    data = ("data=jsonl", f"data.path={path}", "data.val_fraction=0")
    return ["model=hf", f"model.path={folder}", "model.context=200", *data, *more]


def load(*arguments):
    return registry.load(compose(recipe(*arguments)))


def assert_sample(data, index, expected):
    inputs, targets = data.train.reaching(np.array([index]), ())
    labels = expected.pop("labels")
    torch.testing.assert_close(inputs, expected, rtol=0, atol=0)
    assert targets.tolist() == [[*labels[0, 1:].tolist(), -100]]


def test_each_form_of_a_chat_gives_the_same_sample(model, tmp_path):
    usual = chats(tmp_path)[0]
    encoded = base64.b64encode((tmp_path / "0.image").read_bytes()).decode()
    url = {"url": f"data:image/png;base64,{encoded}"}
    llava = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "A car."}]
    parts = [
        {"type": "image", "image": str(tmp_path / "0.image")},
        {"type": "image", "path": "0.image"},
        {"type": "image", "url": f"file://{tmp_path}/0.image"},
        {"type": "image", "base64": encoded},
        {"type": "image_url", "image_url": url},
    ]
    written = "<s>user\n<v><|image_pad|></v>What?</s><s>assistant\n"
    forms = [
        usual,
        SOUND,
        {"conversations": llava, "image": "0.image", "id": 7},
        {"prompt": PLAIN[:1], "completion": PLAIN[1:], "images": [{"path": "0.image"}]},
        {"prompt": "What?", "completion": "A car.", "images": [{"bytes": encoded}]},
        {"prompt": written, "completion": "A car.", "images": ["0.image"]},
        {"instruction": "What?", "output": "A car.", "image": "0.image"},
        {"images": ["0.image", "1.image"]}
        | {"messages": [turn("user", IMAGE, "What?"), ANSWER, turn("user", "And?", IMAGE)]},
        *({"messages": [turn("user", part, "What?"), ANSWER]} for part in parts),
    ]
    data = load(model("qwen2_vl"), write(tmp_path / "d.jsonl", forms))
    processor = transformers.AutoProcessor.from_pretrained(model("qwen2_vl"))
    assert (len(data.train), data.notes) == (len(forms), ["ignored: the field id"])
    for index in range(len(forms)):
        assert_sample(data, index, their_batch(processor, usual, tmp_path))


def test_a_caption_is_the_answer_to_its_image(model, tmp_path, capsys):
    chats(tmp_path)
    file = write(tmp_path / "d.jsonl", [{"image": "0.image", "text": "A car."}])
    assert cli.main(["prepare", *recipe(model("llava"), file)]) == 0
    assert r'"<bos><s>user\n<image>*16</s><s>assistant\n[[A car.</s>]]"' in capsys.readouterr().out


@pytest.mark.parametrize("form", ["parquet", "hf", "hf of parquet"])
def test_datasets_images_are_read_from_their_bytes(form, model, tmp_path):
    records = chats(tmp_path)
    rows = [r | {"images": [Image.open(tmp_path / n).copy() for n in r["images"]]} for r in records]
    table = datasets.Dataset.from_list(rows)
    assert table.features["images"] == datasets.List(datasets.Image())
    if form == "hf":
        table.save_to_disk(tmp_path / "set")
    else:
        table.to_parquet(tmp_path / "set" / "train.parquet")
    data = load(model("idefics3"), tmp_path / "set", f"data={form.split()[0]}")
    processor = transformers.AutoProcessor.from_pretrained(model("idefics3"))
    for index, record in enumerate(records):
        assert_sample(data, index, their_batch(processor, record, tmp_path))


def test_a_folder_of_images_with_metadata_is_read_in_place(model, tmp_path):
    (folder := tmp_path / "set").mkdir()
    picture(0).save(folder / "0.png")
    write(folder / "metadata.jsonl", [{"file_name": "0.png", "text": "A car."}])
    processor = transformers.AutoProcessor.from_pretrained(model("llava"))
    record = {"images": ["0.png"], "messages": [turn("user", IMAGE), ANSWER]}
    config = compose(recipe(model("llava"), folder, "data=hf"))
    assert_sample(registry.load(config), 0, their_batch(processor, record, folder))
    given = datasets.load_dataset(str(folder))["train"]
    assert_sample(registry.load(config, given), 0, their_batch(processor, record, folder))
    assert isinstance(given[0]["image"], Image.Image)  # The user's object still decodes.


def test_no_context_cuts_through_an_image(model, tmp_path):
    records = chats(tmp_path)
    file = write(tmp_path / "d.jsonl", records[1:3])
    processor = transformers.AutoProcessor.from_pretrained(model("llava"))
    whole = their_batch(processor, records[2], tmp_path)
    tokens, labels = whole["input_ids"][0], whole["labels"][0]
    seen = set()
    for context in range(27, len(tokens) + 2, 3):
        data = load(model("llava"), file, f"model.context={context}")
        inputs, targets = data.train.reaching(np.array([1]), ())
        images = len(inputs.get("pixel_values", ()))
        assert (inputs["input_ids"] == processor.image_token_id).sum() == 16 * images
        assert inputs["input_ids"].shape[1] <= context
        assert targets[targets != -100].tolist() == [n for n in labels[:context] if n != -100]
        if images:
            assert inputs["input_ids"][0].equal(tokens[: targets.shape[1]])
            assert inputs["pixel_values"].equal(whole["pixel_values"][:images])
        assert any("are cut" in note for note in data.notes) == (context < len(tokens))
        seen.add(images)
    assert seen == {0, 1, 2}


def test_an_image_after_many_texts_is_found(model, tmp_path):
    chats(tmp_path)
    file = write(tmp_path / "d.jsonl", [{"messages": PLAIN}] * 150 + [SOUND])
    inputs, _ = load(model("llava"), file).train.reaching(np.array([150]), ())
    assert len(inputs["pixel_values"]) == 1
    assert load(model("llava"), write(file, [{"text": "No media.", "image": None}] * 50)).is_text


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (SOUND | {"image": "lost.png"}, "the image lost.png does not exist in"),
        (SOUND | {"image": "0.audio"}, "0.audio is broken: it is not an image"),
        (SOUND | {"image": "https://example.invalid/a.png"}, "a.png is a URL"),
        (SOUND | {"image": 3}, "an image cannot be read"),
        (SOUND | {"audio": "0.audio"}, "has an audio, which the model's processor does not take"),
        (SOUND | {"video": "a.mp4"}, "the field video"),
        (SOUND | {"messages": [turn("user", IMAGE, IMAGE), ANSWER]}, "1 image(s), and 2 place(s)"),
        ({"messages": [turn("user", IMAGE), ANSWER]}, "0 image(s), and 1 place(s)"),
        ({"messages": [turn("user", "<image>"), ANSWER]}, "0 image(s), and its text 1 <image>"),
        (SOUND | {"messages": [PLAIN[0], turn("assistant", IMAGE)]}, "an answer has an image"),
        ({"image": "0.image", "label": 1}, "it has the fields image, label"),
    ],
)
def test_a_broken_record_is_named_or_counted(record, message, model, tmp_path, capsys):
    chats(tmp_path)
    file = write(tmp_path / "d.jsonl", [SOUND, record])
    assert cli.main(["prepare", *recipe(model("llava"), file)]) == 2
    error = the_error(capsys)
    assert f"{file}, line 2: " in error and message in error
    data = load(model("llava"), file, "data.skip_broken=true")
    assert (len(data.train), data.skipped) == (1, 1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.context=20", "nothing in data.path is left to learn within the context of 20"),
        ("data.packing=whole", "data.packing does not go with"),
        ("data.tokenizer=byte", "data.tokenizer does not go with"),
        ("data.processor.do_resise=false", "did you mean data.processor.do_resize"),
    ],
)
def test_settings_that_cannot_hold_are_refused(override, message, model, tmp_path, capsys):
    chats(tmp_path)
    file = write(tmp_path / "d.jsonl", [SOUND])
    assert cli.main(["prepare", *recipe(model("llava"), file, override)]) == 2
    assert message in the_error(capsys)


@pytest.mark.parametrize(
    ("line", "message"),
    [('{"prompt": "a", "response": "b"}', "need records with images"), ("a", "no JSON object")],
)
def test_a_key_for_media_is_refused_without_any(line, message, model, tmp_path, capsys):
    (file := tmp_path / "d.jsonl").write_text(f"{line}\n" * 3)
    assert cli.main(["prepare", *recipe(model("llava"), file, "data.media_root=.")]) == 2
    assert message in the_error(capsys)


def test_a_mixture_refuses_records_with_media(model, tmp_path, capsys):
    file = write(tmp_path / "d.jsonl", chats(tmp_path))
    source = ("data=mixture", "data.sources.a.name=jsonl", f"data.sources.a.path={file}")
    assert cli.main(["prepare", "model=hf", f"model.path={model('llava')}", *source]) == 2
    assert "cannot be a source of a mixture" in the_error(capsys)


def test_files_may_move_and_be_mended_but_not_change_unseen(model, tmp_path):
    (tmp_path / "a").mkdir()
    picture(0, (64, 64)).save(image := tmp_path / "a" / "0.image", "PNG")
    file = write(tmp_path / "d.jsonl", [SOUND | {"image": "1.image"}, SOUND])
    shutil.copy(image, image.with_stem("1"))
    first = load(model("llava"), file, f"data.media_root={tmp_path}/a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    moved = load(model("llava"), file, f"data.media_root={tmp_path}/b")
    assert moved.info.fingerprint == first.info.fingerprint

    image.write_bytes(image.read_bytes()[:2000])  # Its header is still sound.
    with pytest.raises(Stale, match=f"{image} has changed"):
        first.train.batch(np.array([1]), 0, 0)
    cut = load(model("llava"), file, f"data.media_root={tmp_path}/a")
    assert cut.info.fingerprint != first.info.fingerprint
    with pytest.raises(InputError, match=f"line 2: the image {image} is broken"):
        cut.train.batch(np.array([1]), 0, 0)
    skipping = (f"data.media_root={tmp_path}/a", "data.skip_broken=true")
    assert load(model("llava"), file, *skipping).skipped == 1
    shutil.copy(image.with_stem("1"), image)
    assert load(model("llava"), file, *skipping).info.fingerprint == first.info.fingerprint


def test_audio_is_heard_alike_in_any_form_and_at_any_rate(model, tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(440), RATE, "FLOAT")
    stereo = np.stack([1.5 * tone(440, rate=44_100), 0.5 * tone(440, rate=44_100)], 1)
    soundfile.write(tmp_path / "b.flac", stereo, 44_100, "PCM_24")
    records = [
        {"audio": "a.wav", "text": "Box."},
        {"audio": {"array": tone(440).tolist(), "sampling_rate": RATE}, "sentence": "Box."},
        {"audio": {"path": "b.flac", "bytes": None}, "transcription": "Box."},
    ]
    clip = {"bytes": (tmp_path / "a.wav").read_bytes(), "path": "gone.wav"}
    table = datasets.Dataset.from_list([{"audio": clip, "text": "Box."}])
    table.cast_column("audio", datasets.Audio()).save_to_disk(tmp_path / "set")
    german = ("data.processor.language=de", "data.processor.task=transcribe")
    processor = transformers.AutoProcessor.from_pretrained(model("whisper"))
    expected = processor(tone(440), sampling_rate=RATE, return_tensors="pt")["input_features"][0]
    for more in ([write(tmp_path / "d.jsonl", records)], [tmp_path / "set", "data=hf"]):
        source = load(model("whisper"), *more, *german).train
        inputs, labels = source.batch(np.arange(len(source)), 0, 0)
        for features, tokens in zip(inputs["input_features"], labels, strict=True):
            # Resampling rings where the tone begins and ends.
            torch.testing.assert_close(features[:, 3:47], expected[:, 3:47], atol=1e-3, rtol=0)
            text = processor.tokenizer.decode(tokens)
            assert text == "<|de|><|transcribe|><|notimestamps|>Box.<|endoftext|>"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("long.wav", "long.wav lasts 1.50 s, and the model hears only 1 s"),
        ("empty.wav", "empty.wav is broken: it is empty"),
        ("d.jsonl", "d.jsonl is broken: it is no sound WAV"),
        (None, "it needs one clip in the field audio"),
    ],
)
def test_a_clip_that_cannot_be_heard_whole_is_named(name, message, model, tmp_path, capsys):
    soundfile.write(tmp_path / "long.wav", tone(440, 1.5), RATE)
    soundfile.write(tmp_path / "empty.wav", tone(440, 0), RATE)
    file = write(tmp_path / "d.jsonl", [{"audio": name, "text": "Box."}])
    assert cli.main(["prepare", *recipe(model("whisper"), file)]) == 2
    assert message in the_error(capsys)
