"""A corpus is the same samples in every format, and a bad one is named."""

import codecs
import gzip
import json
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from testbed import corpora
from testbed.corpora import everything, jsonl, load
from testbed.helpers import TINY, the_error

import trainer
from launch import cli
from trainer.config.schema.data import TokensConfig
from trainer.data import LoadContext
from trainer.data.formats import tokens as token_format
from trainer.data.text import fields, token_files
from trainer.utils.errors import InputError


@pytest.fixture(scope="module")
def documents(corpus):
    lines = corpus.read_text(encoding="utf-8").splitlines(keepends=True)
    return ["".join(lines[start : start + 20]) for start in range(0, len(lines), 20)]


@pytest.mark.xdist_group("hf")
@pytest.mark.parametrize("tokenizer", ["byte", "hf"])
def test_every_format_gives_the_same_samples(documents, tiny_llama, tmp_path, tokenizer):
    tokens = list("".join(documents).encode())
    size = 256
    if tokenizer == "hf":
        import transformers

        theirs = transformers.AutoTokenizer.from_pretrained(tiny_llama)
        tokenizer = tiny_llama
        tokens = [t for text in documents for t in theirs.encode(text + "</s>")]
        size = len(theirs)
    for name, overrides in corpora.in_each_format(tmp_path, documents, tokens, size).items():
        data = load(*overrides, f"data.tokenizer={tokenizer}")
        inputs, targets = everything(data.train).flatten(1).tolist()
        assert len(inputs) == (int(0.9 * len(tokens)) - 1) // 12 * 12, name
        assert (inputs, targets) == (tokens[: len(inputs)], tokens[1 : len(inputs) + 1]), name
        held = everything(data.val)[1]
        assert held[held >= 0].tolist() == tokens[int(0.9 * len(tokens)) + 1 :], name


@pytest.mark.xdist_group("hf")
def test_every_format_gives_the_same_losses(documents, tmp_path, new_run):
    import datasets

    made = corpora.in_each_format(tmp_path, documents, list("".join(documents).encode()), 256)
    base = (*TINY, "train.steps=3", "log.every=1", "wandb.mode=disabled")
    curves = set()
    table = datasets.Dataset.from_dict({"body": documents})
    for overrides, data in [*((one, None) for one in made.values()), (["data.text=body"], table)]:
        run = new_run()
        trainer.train(*base, *overrides, f"run.dir={run.path}", "train.device=cpu", data=data)
        curves.add((*run.column("loss"), *run.column("val_loss")))
    assert [len(curve) for curve in curves] == [4]


@pytest.mark.xdist_group("hf")
@pytest.mark.parametrize("sentencepiece", [False, True])
def test_a_long_text_is_cut_where_that_changes_no_token(corpus, tmp_path, sentencepiece):
    from testbed.hf_models import make_tokenizer

    theirs = make_tokenizer(corpus, sentencepiece)
    text = corpus.read_text(encoding="utf-8") * 400
    theirs.save_pretrained(tmp_path)
    (tmp_path / "long").write_text(text, encoding="utf-8")
    data = load(f"data.path={tmp_path}/long", f"data.tokenizer={tmp_path}")
    assert data.train.tokens.shards[0].read().tolist() == theirs.encode(text + "</s>")


def learnt(source):
    return [row[row >= 0].tolist() for row in everything(source)[1]]


def test_only_responses_are_learnt_however_they_are_packed(tmp_path):
    pairs = [{"prompt": f"q{n}:", "completion": "a" * n} for n in (1, 2, 3, 30)]
    base = ("data=jsonl", f"data.path={jsonl(tmp_path / 'a', pairs)}", "data.val_fraction=0")
    alone, whole, joined = (load(*base, f"data.packing={p}") for p in ("auto", "whole", "concat"))
    assert list(map(bytes, learnt(alone.train))) == [b"a\n", b"aa\n", b"aaa\n", b"a" * 9]
    assert list(map(bytes, learnt(whole.train))) == [b"a\naa\n", b"aaa\n", b"a" * 9]
    assert b"".join(map(bytes, learnt(joined.train))) == b"a\naa\naaa\n" + b"a" * 27
    assert "1 record(s) exceed the context" in alone.notes[0]
    with pytest.raises(InputError, match="is left to learn"):
        load(*base, context=2)
    # With a validation set of its own, more is trained on, and a resume has to notice.
    other = f"data.val_path={jsonl(tmp_path / 'b', pairs)}"
    assert load(*base[:2]).info != load(*base[:2], other).info


@pytest.mark.xdist_group("hf")
def test_a_chat_learns_each_answer_and_its_end(tiny_llama, tmp_path):
    import transformers

    turns = [
        ("system", "lap"),
        ("user", "fuel"),
        ("assistant", "box"),
        ("user", "box"),
        ("assistant", "flag"),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    theirs = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    base = ("data=jsonl", f"data.tokenizer={tiny_llama}", "data.val_fraction=0")
    data = load(*base, f"data.path={jsonl(tmp_path / 'a', [{'messages': messages}])}", context=64)
    tokens = theirs.apply_chat_template(messages)["input_ids"]
    assert everything(data.train)[0, 0, : len(tokens)].tolist() == tokens
    assert theirs.decode(learnt(data.train)[0]) == "box</s>flag</s>"
    padded = {"text": "a", "input_ids": [5, 6, 7, 8, 0], "attention_mask": [1, 1, 1, 1, 0]}
    ready = [padded | {"labels": [-100, -100, 7, 8, 0]}]
    assert learnt(load(*base, f"data.path={jsonl(tmp_path / 'b', ready)}").train) == [[7, 8]]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.rstrip().encode("utf-16"),
        lambda text: gzip.compress(text.replace("\n", " \n\ufeff").encode("utf-8-sig")),
    ],
    ids=["bom_crlf_blank", "utf16", "joined_and_gzipped"],
)
def test_jsonl_reads_the_same_however_it_was_saved(documents, tmp_path, save):
    clean = jsonl(tmp_path / "clean", [{"text": text} for text in documents])
    (tmp_path / "SAVED.JSONL").write_bytes(save(clean.read_text()))
    (tmp_path / "._SAVED.JSONL").write_bytes(b"\0\5\26\7")
    assert (
        load("data=jsonl", f"data.path={tmp_path}").info
        == load("data=jsonl", f"data.path={clean}").info
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"txet": "a"}', "the field text is missing"),
        (b'{"text": 7}', "is not text"),
        (b'{"text": "caf\xe9"}', "not valid UTF-8"),
        (b'{"text": "\\ud800"}', "not valid UTF-8"),
        (b"[1]", "no JSON object"),
        (b'{"a":' * 100_000, "nested too deeply"),
        (b"x" * (fields.LIMIT + 1), "the limit"),
    ],
    ids=range(8),
)
def test_a_broken_record_is_named_or_on_request_skipped(documents, tmp_path, capsys, line, message):
    clean = jsonl(tmp_path / "clean", [{"text": text} for text in documents])
    first, rest = clean.read_bytes().split(b"\n", 1)
    (tmp_path / "bad").write_bytes(b"\n".join([first, b"", line, rest]))
    command = ["prepare", "--json", *TINY, "data=jsonl", f"data.path={tmp_path}/bad"]
    assert cli.main(command) == 2
    error = the_error(capsys)
    assert f"{tmp_path}/bad, line 3: " in error
    assert message in error
    assert cli.main([*command, "data.skip_broken=true"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["skipped"] == 1
    assert found["fingerprint"] == load("data=jsonl", f"data.path={clean}").info.fingerprint


@pytest.mark.xdist_group("hf")
def test_a_cut_shard_is_named_in_every_format(documents, tmp_path):
    made = corpora.in_each_format(tmp_path, documents, list("".join(documents).encode()), 256)
    for name in made.keys() - {"text", "jsonl", "datasets"}:
        file = max(f for f in (tmp_path / name).iterdir() if f.suffix != ".idx")
        file.write_bytes(file.read_bytes()[: -9 if name == "headerless" else -16])
        skip = ["data.skip_broken=true"] * ("data=tokens" not in made[name])
        with pytest.raises(InputError, match=f"{file} is cut short"):
            load(*made[name], *skip)


@given(st.sampled_from(["llmc", "megatron", "npy"]), st.data())
def test_a_damaged_header_gets_a_clear_error(tmp_path_factory, kind, draw):
    file = tmp_path_factory.mktemp(kind) / "shard.bin"
    getattr(corpora, kind)(file, np.arange(700))
    damaged = file.with_suffix(".idx") if kind == "megatron" else file
    raw = bytearray(damaged.read_bytes())
    # Of NumPy's, the rest is text in which some changes mean the same.
    size = {"llmc": 12, "megatron": 34, "npy": 10}[kind]
    if draw.draw(st.booleans()):
        for place in draw.draw(st.sets(st.integers(0, size - 1), min_size=1, max_size=4)):
            raw[place] ^= draw.draw(st.integers(1, 255))
    else:
        del raw[draw.draw(st.integers(0, len(raw) - 1)) :]
    damaged.write_bytes(raw)
    with pytest.raises(InputError, match=r"shard\.bin .*(damaged|empty)"):
        token_files.examine(file)


@given(st.integers(10, 127), st.integers(1, 255))
def test_no_change_to_a_numpy_header_gives_other_tokens(tmp_path_factory, place, flip):
    file = tmp_path_factory.mktemp("npy") / "shard.npy"
    corpora.npy(file, np.arange(700))
    raw = bytearray(file.read_bytes())
    raw[place] ^= flip
    file.write_bytes(raw)
    try:
        data = token_format.load(TokensConfig(str(file), vocab_size=700), LoadContext(12))
    except InputError as error:
        assert "shard.npy" in str(error)
    else:
        assert data.train.tokens.shards[0].read().tolist() == list(range(700))


def test_wide_tokens_without_a_header_are_not_read_as_narrow_ones(tmp_path):
    np.arange(500, dtype="<u4").tofile(tmp_path / "a.bin")
    base = ("data=tokens", f"data.path={tmp_path}", "data.vocab_size=500")
    with pytest.raises(InputError, match=r"set data\.dtype"):
        load(*base)
    assert everything(load(*base, "data.dtype=uint32").train)[0, 0].tolist() == list(range(12))


def test_validation_shards_beside_training_shards_are_not_trained_on(tmp_path):
    for name, token in (("web_train_0", 1), ("web_train_1", 2), ("web_val_0", 3)):
        corpora.llmc(tmp_path / f"{name}.bin", [token] * 50)
    both = f"data.path={tmp_path}/web_train_{{0..1}}.bin", f"data.val_path={tmp_path}/*val*"
    for places in ([f"data.path={tmp_path}"], both):
        data = load("data=tokens", "data.vocab_size=4", *places)
        assert everything(data.train).unique().tolist() == [1, 2]
        assert sum(learnt(data.val), []) == [3] * 49  # noqa: RUF017


def test_a_token_beyond_the_vocabulary_is_named_at_the_start_or_when_it_is_met(tmp_path):
    file = tmp_path / "a.bin"
    base = ("data=tokens", f"data.path={tmp_path}", "data.vocab_size=9")
    corpora.headerless(file, [5] * 99 + [9])
    with pytest.raises(InputError, match=r"a\.bin: token 99 is 9, beyond the vocabulary of 9"):
        load(*base)
    with file.open("wb") as sparse:
        sparse.truncate(1 << 36)
        os.pwrite(sparse.fileno(), b"\x09\0", 2 * 12_000_005)
    data = load(*base)
    assert torch.equal(data.train.batch(np.array([2**31]), 0, 0)[0], torch.zeros(1, 12).long())
    with pytest.raises(InputError, match="token 12,000,005 is 9"):
        data.train.batch(np.array([1_000_000]), 0, 0)


@pytest.mark.parametrize("kind", ["tokens", "jsonl"])
def test_data_may_move_but_a_file_that_has_changed_is_named(new_run, tmp_path, capsys, kind):
    def write(name, letter):
        file = tmp_path / "data" / f"{name}.{'bin' if kind == 'tokens' else kind}"
        file.parent.mkdir(exist_ok=True)
        corpora.llmc(file, list(letter.encode() * 99)) if kind == "tokens" else jsonl(
            file, [{"text": letter * 99}]
        )
        os.utime(file, (0, 0))

    write("a", "x"), write("b", "y")
    base = (*TINY, f"data={kind}", "data.tokenizer=byte", "train.steps=3")
    run = new_run().train(*base, f"data.path={tmp_path}/data", "train.stop_at=1")
    write("b", "z")
    before = run.fingerprint()
    run.train(*base, f"data.path={tmp_path}/data", code=2)
    assert "(b." in the_error(capsys)
    assert run.fingerprint() == before
    write("b", "y")
    run.train(*base, f"data.path={(tmp_path / 'data').rename(tmp_path / 'moved')}")
    assert run.step == 3
