"""A CSV file reads like the same records in JSON Lines, and its cells stay text."""

import codecs
import gzip
import json

import pytest
import torch
from testbed import corpora
from testbed.corpora import jsonl, load, named_targets, targets, write_csv

from trainer.utils.errors import InputError

PAIRS = [
    {"prompt": "a, b; c", "response": "007"},
    {"prompt": 'say "hi"\nnow', "response": "None"},
    {"prompt": "café", "response": "[1]"},
]
CLEAN = 'prompt,response\n"a, b; c",007\n"say ""hi""\nnow",None\ncafé,[1]\n'
SEMICOLONS = 'prompt;response\n"a, b; c";007\n"say ""hi""\nnow";None\ncafé;[1]\n'
TABS = 'prompt\tresponse\na, b; c\t007\n"say ""hi""\nnow"\tNone\ncafé\t[1]\n'


def read(folder, content, *more, name="a.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load("data=csv", f"data.path={folder / name}", *more, context=32)


def fingerprint(folder, records):
    path = jsonl(folder / "a.jsonl", records)
    return load("data=jsonl", f"data.path={path}", context=32).info.fingerprint


@pytest.mark.parametrize(
    ("content", "more"),
    [
        (CLEAN, []),
        (codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode() + b",\r\n\r\n", []),
        (TABS.encode("utf-16"), []),
        (gzip.compress(CLEAN.rstrip().encode()), []),
        ("sep=;\n" + SEMICOLONS, []),
        ("Export of 1 May,\n,\n" + CLEAN.replace("prompt,response", "Prompt ,RESPONSE"), []),
        (CLEAN.replace("café", "prompt,response\ncafé"), []),
        (SEMICOLONS.encode("cp1252"), ["data.encoding=cp1252"]),
        (CLEAN.partition("\n")[2], ["data.columns=[prompt,response]"]),
    ],
    ids=["clean", "excel", "utf16", "gzip", "sep", "title", "joined", "cp1252", "no_header"],
)
def test_it_reads_the_same_however_it_was_saved(tmp_path, content, more):
    assert read(tmp_path, content, *more).info.fingerprint == fingerprint(tmp_path, PAIRS)


def test_a_quote_in_tsv_may_be_just_a_character(tmp_path):
    rows = [('"so it', "a"), ('ends"', "b"), ("c", "d")]
    content = "prompt\tresponse\n" + "".join(f"{a}\t{b}\n" for a, b in rows)
    expected = fingerprint(tmp_path, [{"prompt": a, "response": b} for a, b in rows])
    assert read(tmp_path, content, name="a.tsv").info.fingerprint == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "a,b,c\n", "line 6: it has 3 cells for 2 columns"),
        (CLEAN + "a\n", "line 6: the field response is missing"),
        (CLEAN + '"a,b\nc,d\n', "a quoted cell in line 6 does not end"),
        (CLEAN.encode("cp1252"), "line 5: it is not valid utf-8 text"),
        ("text,text\na,b\n", "two columns named text"),
        ("question,answer\na,b\n", "has the fields question, answer"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return (*corpora.classifier(tmp_path_factory.mktemp("model")), "data.val_fraction=0")


def labelled(folder, model, labels, *more, kind="csv"):
    write_csv(folder / "train.csv", [{"text": "007", "label": label} for label in labels])
    return load(*model, f"data={kind}", f"data.path={folder}", *more)


@pytest.mark.parametrize("kind", ["csv", "hf"])
@pytest.mark.parametrize(
    "names",
    [["None", "NA", "null", "nan", "Mild"], ["007", "7", "1e3"], ["1.1", "1.10"], ["90210", "-1"]],
)
def test_cells_stay_text(tmp_path, model, kind, names):
    data = labelled(tmp_path, model, names, kind=kind)
    assert (named_targets(data, data.train), data.info.classes) == (names, len(names))
    assert data.train.examples[0].tokens.tolist() == [1, 55, 2]


def test_whole_numbers_keep_their_order_and_a_trained_models_names(tmp_path, model):
    assert targets(labelled(tmp_path, model, range(12)).train) == list(range(12))
    trained = corpora.classifier(tmp_path / "model", ["low", "mid", "high"])
    data = labelled(tmp_path, trained, [2, 0], "data.val_fraction=0")
    assert named_targets(data, data.train) == ["high", "low"]


@pytest.mark.parametrize(
    ("cells", "override", "expected"),
    [
        (["1", "5"], "task._target_=torch.nn.MSELoss", [[1], [5]]),
        (["1", "2.5"], "task._target_=my.loss", [[1], [2.5]]),
        (["1", "5"], "model.options.problem_type=regression", [[1], [5]]),
        (["[1, 0]", "[1,1]"], "task._target_=torch.nn.BCEWithLogitsLoss", [[1, 0], [1, 1]]),
    ],
)
def test_cells_are_numbers_for_a_task_that_needs_them(tmp_path, model, cells, override, expected):
    path = jsonl(tmp_path / "a.jsonl", [{"text": "1", "label": json.loads(one)} for one in cells])
    assert targets(load(*model, "data=jsonl", f"data.path={path}", override).train) == expected
    path.unlink()
    _, found = labelled(tmp_path, model, cells, override).train.batch(torch.arange(2).numpy(), 0, 0)
    assert (found.dtype, found.tolist()) == (torch.float32, expected)


@pytest.mark.parametrize(
    ("cells", "more", "message"),
    [
        (["3.8", "2.25"], [], "may be scores or the names of classes"),
        (["3,8"], ["task._target_=torch.nn.MSELoss"], "line 2: .* the task needs a number"),
        (["a", "b", ""], [], "line 4: the field label is empty"),
    ],
)
def test_a_label_that_is_unclear_is_refused(tmp_path, model, cells, more, message):
    with pytest.raises(InputError, match=message):
        labelled(tmp_path, model, cells, *more)


def test_lists_are_read_as_pandas_writes_them(tmp_path, model):
    tagging = (*model, "model.auto_class=AutoModelForTokenClassification")
    records = [{"tokens": ["1", "2"], "tags": ["O", "B"]}]
    data = read(tmp_path, write_csv(tmp_path / "a.csv", records).read_bytes(), *tagging)
    assert targets(data.train)[0][:4] == [-100, 1, 0, -100]
    with pytest.raises(InputError, match="the field tokens is not a list"):
        read(tmp_path, "tokens,tags\n['1' '2'],['O' 'B']\n", *tagging)
