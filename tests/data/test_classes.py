"""A class is known by its name, wherever that comes from."""

import io
import json
import re
import tarfile
import unicodedata

import datasets
import pytest
from PIL import Image
from testbed import corpora
from testbed.corpora import jsonl, load, named_targets, targets

from launch import cli
from trainer.config.compose import compose
from trainer.data import History
from trainer.data.formats import registry
from trainer.utils.errors import InputError


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return corpora.classifier(tmp_path_factory.mktemp("model"))


def records(folder, names):
    path = jsonl(folder / "a.jsonl", [{"text": "1", "label": name} for name in names])
    return ("data=jsonl", f"data.path={path}", "data.val_fraction=0")


def numbered(names, labels):
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=names)}
    columns = {"text": ["1"] * len(labels), "label": labels}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def saved(folder, kind, **splits):
    if kind == "hf":
        datasets.DatasetDict(splits).save_to_disk(folder / "data")
    for name, split in splits.items() if kind == "parquet" else ():
        split.to_parquet(folder / "data" / f"{name}.parquet")
    return (f"data={kind}", f"data.path={folder}/data")


@pytest.mark.parametrize("kind", ["hf", "parquet"])
def test_splits_and_the_model_may_each_number_the_classes_in_their_own_way(tmp_path, encoder, kind):
    train, val = numbered(["pos", "neg"], [0, 0, 1]), numbered(["neg", "pos"], [0, 1])
    source = saved(tmp_path, kind, train=train, validation=val)
    trained = corpora.classifier(tmp_path / "model", ["NEG", "MIXED", "POS"])
    for model, labels, numbers in (
        (encoder, ["pos", "neg"], ([0, 0, 1], [1, 0])),
        (trained, ["NEG", "MIXED", "POS"], ([2, 2, 0], [0, 2])),
        (
            (*encoder, "model.options.id2label={0: up, 1: down}"),
            ["up", "down"],
            ([0, 0, 1], [1, 0]),
        ),
    ):
        data = load(*model, *source)
        assert (data.info.labels, (targets(data.train), targets(data.val))) == (labels, numbers)


def test_a_head_keeps_the_rows_of_the_classes_that_it_knows(tmp_path):
    source = records(tmp_path, ["bad", "good", "average"])
    model = corpora.classifier(tmp_path / "a", ["good", "bad", "neutral"])
    assert load(*model, *source).info.labels == ["good", "bad", "average"]
    inverse = {"good": 0, "average": 1, "bad": 2}
    model = corpora.classifier(tmp_path / "b", label2id=inverse, num_labels=3)
    config = json.loads((tmp_path / "b/config.json").read_text()) | {"label2id": inverse}
    (tmp_path / "b/config.json").write_text(json.dumps(config))
    assert targets(load(*model, *source).train) == [2, 0, 1]


def test_spaces_and_accents_make_no_other_class(tmp_path, encoder):
    names = ["passé", " passé ", unicodedata.normalize("NFD", "passé"), "new\xa0"]
    data = load(*encoder, *records(tmp_path, names))
    assert (data.info.labels, targets(data.train)) == (["new", "passé"], [1, 1, 1, 0])


def test_letter_case_is_asked_about_and_either_answer_works(tmp_path, encoder):
    source = (*encoder, *records(tmp_path, ["Good", "good", "bad"]))
    with pytest.raises(InputError, match="Good and good differ only in letter case") as refusal:
        load(*source)
    one = load(*source, re.search("'(.*)'", str(refusal.value))[1])
    assert named_targets(one, one.train) == ["good", "good", "bad"]
    two = load(*source, "model.options.id2label={0: good, 1: Good, 2: bad}")
    assert targets(two.train) == [1, 0, 2]


def test_a_single_class_is_refused(tmp_path, encoder):
    with pytest.raises(InputError, match="label is good in every record"):
        load(*encoder, *records(tmp_path, ["good", "good"]))


def pictures(root, *names):
    for name in names:
        (root / name).mkdir(parents=True)
        Image.new("L", (4, 4)).save(root / name / "0.png")
    return root


def test_folders_keep_the_numbers_of_the_run_that_is_evaluated(tmp_path):
    config = compose(["model=cnn", "data=images", f"data.path={pictures(tmp_path, 'b', 'c')}"])
    data = registry.load(config, history=History(["a", "b", "c"], labels_are_fixed=True))
    assert (targets(data.train), data.info.classes) == ([1, 2], 3)
    with pytest.raises(InputError, match="the class c, which the model lacks"):
        registry.load(config, history=History(["a", "b"], labels_are_fixed=True))


def test_torchvisions_splits_and_a_mixtures_sources_agree_by_name(tmp_path):
    pictures(tmp_path, "train/cat", "train/dog", "test/dog", "more/ant", "more/cat")
    data = load(
        "model=cnn", "data=torchvision", "data.dataset=ImageFolder", f"data.path={tmp_path}"
    )
    assert named_targets(data, data.val) == ["dog"]
    sources = [
        f"data.sources.{n}={{name: images, path: {tmp_path / n}}}" for n in ("more", "train")
    ]
    data = load("model=cnn", "data=mixture", *sources)
    found = [named_targets(data, source) for source in data.train.sources]
    assert found == [["ant", "cat"], ["cat", "dog"]]


def test_tar_shards_may_name_their_classes(tmp_path):
    Image.new("L", (4, 4)).save(picture := io.BytesIO(), "png")
    for shard, names in (("0", ["dog\n", "cat"]), ("1", ["cat", "ant"])):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for number, name in enumerate(names):
                for suffix, content in (("png", picture.getvalue()), ("cls", name.encode())):
                    member = tarfile.TarInfo(f"{number}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    data = load("model=cnn", "data=webdataset", f"data.path={tmp_path}", "data.val_fraction=0")
    assert (data.info.labels, targets(data.train)) == (["ant", "cat", "dog"], [2, 1, 1, 0])


def test_prepare_shows_the_classes_with_their_counts(tmp_path, encoder, capsys):
    val = jsonl(tmp_path / "b.jsonl", [{"text": "1", "label": name} for name in ("wet", "snow")])
    source = (*records(tmp_path, ["wet", "dry", "wet"]), f"data.val_path={val}")
    assert cli.main(["prepare", *encoder, *source, "model.context=12"]) == 0
    shown = capsys.readouterr().out
    assert "3 classes (training + validation): dry (1 + 0), snow (0 + 1), wet (2 + 1)" in shown
    assert "only the validation data has the class snow" in shown


def test_a_run_starts_by_naming_its_classes_and_how_it_updates(tmp_path, new_run):
    source = ("model=cnn", "data=images", f"data.path={pictures(tmp_path / 'a', 'dry', 'wet')}")
    update = ("optimizer=sgd", "optimizer.lr=0.2", "schedule.warmup=1", "train.steps=2")
    log = new_run().train(*source, *update, "loader.workers=0", "model.channels=[4]").log()
    assert "2 classes (training + validation): dry (1 + 0), wet (1 + 0)" in log
    assert (
        "SGD (lr 0.2, weight_decay 0, momentum 0.9); warm-up to step 1, cosine decay to 0.02; "
        "gradient norm clipped to 1"
    ) in log
