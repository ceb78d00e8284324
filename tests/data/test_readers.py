"""Every field, file and member is used, reported as ignored, or refused."""

import datetime
import io
import json
import tarfile

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from testbed.corpora import everything, jsonl, load
from testbed.helpers import TINY
from testbed.hf_models import make_tokenizer
from tokenizers import processors

from launch import cli
from trainer.data import preview
from trainer.utils.errors import InputError


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


Q = said("user", "Q")
A = said("assistant", "A")
CALL = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
PLAIN = "user: Q\nassistant: [[A\n]]"


def read(folder, record, *overrides, table="jsonl"):
    """The sample with its targets in brackets, and the notes."""
    if table == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), path := folder / "a.pq")
    else:
        path = jsonl(folder / "a.jsonl", [record])
    data = load(f"data={table}", f"data.path={path}", "data.packing=none", *overrides, context=256)
    return json.loads(preview.first_sample(data)), " ".join(data.notes)


@pytest.mark.parametrize("table", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        # OpenAI's
        (
            {"messages": [Q, said("assistant", "B", weight=0), Q, A]},
            "user: Q\nassistant: B\n" + PLAIN,
        ),
        (
            {
                "messages": [
                    said(m["role"], [{"type": "text", "text": m["content"]}]) for m in (Q, A)
                ]
            },
            PLAIN,
        ),
        ({"messages": [Q, A], "tools": [{"name": "f"}]}, 'tools: [{"name": "f"}]\n' + PLAIN),
        # TRL's
        (
            {"prompt": [Q, said("assistant", "B"), Q], "completion": [A]},
            "user: Q\nassistant: B\n" + PLAIN,
        ),
        ({"input_ids": [65, 66, 67], "completion_mask": [0, 0, 1]}, "AB[[C]]"),
        (
            {"input_ids": [65, 66, 67], "labels": [65, 66, 67], "assistant_masks": [0, 1, 0]},
            "A[[B]]",
        ),
        # axolotl's and torchtune's
        (
            {"messages": [Q, said("assistant", "B", train=False), Q, A]},
            "user: Q\nassistant: B\n" + PLAIN,
        ),
        (
            {"messages": [Q, said("assistant", "B", masked=True), Q, A]},
            "user: Q\nassistant: B\n" + PLAIN,
        ),
        # ShareGPT's
        ({"messages": [Q, said("Assistant", "A"), Q, said("chatgpt", "A")]}, 2 * PLAIN),
        (
            {
                "system": "S",
                "conversations": sharegpt(
                    ("human", "Q"), ("function_call", "f()"), ("observation", "1"), ("gpt", "A")
                ),
            },
            "system: S\nuser: Q\nassistant: [[f()\n]]tool: 1\nassistant: [[A\n]]",
        ),
        # Alpaca's
        ({"instruction": "Q", "input": "", "output": "A"}, PLAIN),
        (
            {"instruction": "Add", "input": "1 1", "output": "2", "history": [["Q", "A"]]},
            PLAIN + "user: Add\n1 1\nassistant: [[2\n]]",
        ),
    ],
)
def test_a_convention_that_changes_what_is_learnt_is_honoured(tmp_path, record, expected, table):
    assert read(tmp_path, record, table=table) == (expected, "")


def test_named_alpaca_fields_keep_the_input_and_tool_arguments_are_not_quoted_twice(tmp_path):
    record = {"instruction": "Add", "input": "1 1", "output": "2"}
    named = ("data.prompt=instruction", "data.response=output")
    assert read(tmp_path, record, *named) == ("Add\n1 1\n[[2\n]]", "")
    text, _ = read(tmp_path, {"messages": [Q, said("assistant", None, tool_calls=[CALL])]})
    assert '"arguments": {"x": 1}' in text.partition("[[")[2]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [Q, said("narrator", "x"), A]}, "the role narrator is not known"),
        ({"messages": [Q, said("assistant", "A", weight=0.5)]}, "weight is 0.5"),
        ({"messages": [said("user", "Q", train=True), A]}, "only answers are learnt"),
        ({"messages": [Q, said("assistant", "A", train_detail=[{}])]}, "train_detail"),
        ({"messages": [said("user", [{"type": "image_url"}]), A]}, "image_url"),
        ({"messages": [Q, A], "images": ["a.png"]}, "the field images"),
        ({"messages": [Q, A], "functions": [{}]}, "the field functions"),
        ({"messages": [Q, A], "weight": 2}, "the field weight"),
        ({"messages": [said("system", "S"), Q, A], "system": "T"}, "two system prompts"),
        ({"prompt": "Q", "completion": "A", "label": False}, "bad answer"),
        ({"prompt": "Q", "completion": "A", "system": "S"}, "the field system"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "examples/recipes/dpo.py"),
        ({"input_ids": [1, 2, 3], "seq_lengths": [1, 2]}, "seq_lengths"),
    ],
)
def test_or_else_it_is_refused(tmp_path, record, message):
    with pytest.raises(InputError, match=f"line 1.*{message}"):
        read(tmp_path, record)


@pytest.mark.parametrize("table", ["jsonl", "parquet"])
def test_what_has_no_use_is_reported(tmp_path, table):
    assert read(tmp_path, {"text": "AB", "id": 1}, table=table)[1] == "ignored: the field id"
    record = {"messages": [said("user", "Q", name="me"), A], "text": "T"}
    notes = "ignored: the field text, the message key name"
    assert read(tmp_path, record, table=table) == (PLAIN, notes)


def test_a_json_array_reads_like_its_lines(tmp_path):
    records = [{"instruction": f"Q{n}", "input": "", "output": "A"} for n in range(5)]
    lines = load("data=jsonl", f"data.path={jsonl(tmp_path / 'a.jsonl', records)}", context=32)
    (array := tmp_path / "array" / "a.json").parent.mkdir()
    for indent in (None, 2):
        array.write_text(json.dumps(records, indent=indent))
        assert load("data=jsonl", f"data.path={array.parent}", context=32).info == lines.info
    array.write_text(json.dumps(records)[:-1])
    with pytest.raises(InputError, match="cut short"):
        load("data=jsonl", f"data.path={array}", context=32)


# Each writes earlier turns in another way than the last: as Qwen3, Phi-3 and gpt-oss do.
REWRITING = {
    "thoughts": (
        "{% for m in messages %}<s>{{ m.role }}\n"
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}",
        "<s>user\nQ</s>\n<s>assistant\n[[A</s>\n]]<s>user\nQ</s>\n<s>assistant\n[[hm</think>B</s>\n]]",
    ),
    "closing": (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<s>{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt else '</s>' }}",
        "user:Q<s>assistant:[[hm</think>A<s>]]user:Q<s>assistant:[[hm</think>B<s></s>]]",
    ),
    "returning": (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{{ '</s>' if loop.last and not add_generation_prompt else '<s>' }}{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}",
        "user:Q<s>assistant:[[hm</think>A<s>]]user:Q<s>assistant:[[hm</think>B</s>]]",
    ),
}


@pytest.fixture
def tokenizer(corpus, tmp_path):
    """Saves one with a template, and gives it with the override that names it."""

    def save(template=None, change=lambda made: None):
        made = make_tokenizer(corpus)
        made.chat_template = template or made.chat_template
        change(made)
        made.save_pretrained(tmp_path / "tokenizer")
        return made, f"data.tokenizer={tmp_path}/tokenizer"

    return save


@pytest.mark.parametrize(("template", "expected"), REWRITING.values(), ids=REWRITING)
def test_answers_are_found_under_a_template_that_rewrites_them(
    tmp_path, tokenizer, template, expected
):
    made, named = tokenizer(template)
    chat = [Q, said("assistant", "hm</think>A"), Q, said("assistant", "hm</think>B")]
    text, _ = read(tmp_path, {"messages": chat}, named)
    assert text == expected
    assert text.replace("[[", "").replace("]]", "") == made.apply_chat_template(
        chat, tokenize=False
    )


# As gpt-oss's: a tool call has no content, and thoughts go once there is a final answer.
CHANNELS = (
    "{% for m in messages %}{% if m.tool_calls %}"
    "{% if m.thinking and messages[-1].role != 'assistant' or loop.last %}"
    "assistant<s>{{ m.thinking }}</s>{% endif %}"
    "assistant to={{ m.tool_calls[0].function.name }}<s>"
    "{{ m.tool_calls[0].function.arguments | tojson }}</s>"
    "{% else %}{{ m.role }}<s>{{ m.content }}</s>{% endif %}{% endfor %}"
    "{{ 'assistant' if add_generation_prompt }}"
)


def test_a_tool_call_is_learnt_whole_and_a_dropped_one_is_refused(tmp_path, tokenizer):
    _, named = tokenizer(CHANNELS)
    calling = said("assistant", "", thinking="hm", tool_calls=[CALL])
    text, _ = read(tmp_path, {"messages": [Q, calling, said("tool", "1"), A]}, named)
    assert text == 'user<s>Q</s>assistant[[ to=f<s>{"x": 1}</s>]]tool<s>1</s>assistant[[<s>A</s>]]'
    with pytest.raises(InputError, match="only one of a message's tool calls"):
        read(tmp_path, {"messages": [Q, calling | {"tool_calls": [CALL, CALL]}]}, named)


def test_a_template_that_takes_arguments_as_text_gets_them_so(tmp_path, tokenizer):
    as_text = "{{ '(' + m.tool_calls[0].function.arguments }}"
    _, named = tokenizer(
        CHANNELS.replace("{{ m.tool_calls[0].function.arguments | tojson }}", as_text)
    )
    text, _ = read(tmp_path, {"messages": [Q, said("assistant", "", tool_calls=[CALL])]}, named)
    assert text.endswith('({"x": 1}</s>]]')


def test_what_only_looks_like_a_convention_is_not_taken_for_one(tmp_path):
    assert read(tmp_path, {"messages": [Q, A], "tools": "[]"}) == (PLAIN, "")
    assert read(tmp_path, {"prompt": "Q", "response": "A", "conversation": "c17"})[0] == "Q[[A\n]]"
    assert read(tmp_path, {"input_ids": [65, 66], "system": "S"})[0] == "A[[B]]"
    call = {"function": {"name": "f", "arguments": {"a": None}}}
    assert "null" in read(tmp_path, {"messages": [Q, said("assistant", "", tool_calls=[call])]})[0]


def test_a_description_beside_the_validation_records_is_not_read(tmp_path):
    (val := tmp_path / "val").mkdir()
    jsonl(val / "v.jsonl", [{"text": "box"}])
    (val / "meta.json").write_text("{\n}")
    assert "meta.json" in read(tmp_path, {"text": "AB"}, f"data.val_path={val}")[1]


def test_a_template_that_drops_tools_is_refused_and_one_with_a_date_is_fixed(tmp_path, tokenizer):
    made, named = tokenizer()
    with pytest.raises(InputError, match="leaves out tools"):
        read(tmp_path, {"messages": [Q, A], "tools": [{"name": "f"}]}, named)
    _, named = tokenizer("{{ strftime_now('%Y-%m-%d') }}" + made.chat_template)
    text, _ = read(tmp_path, {"messages": [Q, A]}, named)
    assert text.startswith("2024-07-26")
    assert str(datetime.date.today()) not in text


def test_a_pair_gets_the_tokens_of_its_joined_text(tmp_path, tokenizer):
    made, named = tokenizer()
    path = jsonl(tmp_path / "a.jsonl", [{"prompt": "box this ", "completion": "lap"}])
    inputs, targets = everything(load("data=jsonl", f"data.path={path}", named).train)[:, 0]
    joined = made.encode("box this lap")
    assert joined != made.encode("box this ") + made.encode("lap")
    assert inputs[: len(joined)].tolist() == joined
    assert made.decode(targets[targets >= 0]) == " lap</s>"


@pytest.mark.parametrize("text", ["box", "<s>box</s>", "<s>box"])
def test_bos_and_eos_come_once(tmp_path, tokenizer, text):
    def with_bos(made):
        opening = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        made.backend_tokenizer.post_processor = opening

    _, named = tokenizer(change=with_bos)
    assert read(tmp_path, {"text": text}, named)[0] == "<s>[[box</s>]]"


def test_an_added_token_without_an_embedding_is_named(tmp_path, tokenizer):
    made, named = tokenizer(change=lambda made: made.add_tokens(["<tool>"]))
    transformers.LlamaConfig(vocab_size=len(made) - 1).save_pretrained(tmp_path / "tokenizer")
    with pytest.raises(InputError, match=r"line 1: .*<tool>.*resize_token_embeddings"):
        read(tmp_path, {"prompt": "box", "response": " <tool>"}, named)


def test_prepare_shows_a_sample_with_its_targets_marked(tmp_path, capsys):
    path = jsonl(tmp_path / "a.jsonl", [{"messages": [Q, A], "id": 1}])
    assert cli.main(["prepare", "data=jsonl", f"data.path={path}"]) == 0
    shown = capsys.readouterr().out
    assert json.dumps(PLAIN) in shown
    assert "ignored: the field id" in shown


def test_linked_folders_are_read_and_other_files_reported(tmp_path):
    for name in ("corpus/a.txt", "books/b.txt", "corpus/notes.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x" * 999 + "\n")
    (tmp_path / "corpus" / "books").symlink_to(tmp_path / "books")
    (tmp_path / "corpus" / "latest").symlink_to(tmp_path / "books")
    (tmp_path / "books" / "loop").symlink_to(tmp_path / "corpus")
    data = load(f"data.path={tmp_path}/corpus", "data.val_fraction=0", context=10)
    assert len(data.train) == 199
    assert [note.rpartition(": ")[2] for note in data.notes] == ["notes.md"]


def test_megatrons_indexes_are_no_tokens_and_dolmas_files_need_no_header(tmp_path):
    tokens = np.arange(25, dtype="<u2")
    tokens.tofile(tmp_path / "part-0-00000.npy")
    for name in ("abc-GPTDataset-train-shuffle_index.npy", "x_indexmap_9ns_doc_idx.npy"):
        np.save(tmp_path / name, np.arange(20))
    data = load("data=tokens", f"data.path={tmp_path}", "data.vocab_size=30", "data.val_fraction=0")
    assert everything(data.train)[0].flatten().tolist() == tokens[:24].tolist()
    assert "Megatron's cached indexes" in data.notes[0]


def pictures(root, splits, pixels=lambda level: np.full((8, 8), level, "u1"), suffix="png"):
    for split, count in splits.items():
        for name, level in (("dark", 60), ("light", 200)):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                Image.fromarray(pixels(level + number)).save(
                    root / split / name / f"{number}.{suffix}"
                )
    return ("model=cnn", "data=images", f"data.path={root}")


def test_an_image_folders_dev_split_validates_and_the_rest_is_reported(tmp_path):
    overrides = pictures(tmp_path, {"train": 5, "dev": 3, "test": 4})
    (tmp_path / "train" / "dark" / "a.heic").write_bytes(b"x")
    data = load(*overrides)
    assert (len(data.train), len(data.val)) == (10, 6)
    assert [note.rpartition(": ")[2] for note in data.notes] == ["test", "dark/a.heic"]


def test_deep_images_keep_their_levels_or_are_refused(tmp_path):
    def first_pixels(name, pixels, suffix):
        overrides = pictures(tmp_path / name, {"train": 2}, pixels, suffix)
        train = load(*overrides, "data.mean=0", "data.std=1", "data.val_fraction=0").train
        return train.batch(np.arange(4), 0, 0)[0][:, 2, 0, 0]

    levels = torch.tensor([60.0, 61, 200, 201])
    floats = first_pixels("float", lambda level: np.full((8, 8), level / 255, "f4"), "tif")
    torch.testing.assert_close(floats, levels / 255)
    deep = first_pixels("16", lambda level: np.full((8, 8), level, "u2"), "png")
    torch.testing.assert_close(deep, levels / 65535, atol=0, rtol=1e-6)
    for kind, message in (("i4", "32-bit integers"), ("f4", "floats from 60")):
        with pytest.raises(InputError, match=message):
            first_pixels(kind, lambda level, kind=kind: np.full((8, 8), level, kind), "tif")


def test_a_shards_members_are_used_reported_or_refused(tmp_path):
    def shard(*members):
        with tarfile.open(tmp_path / "0.tar", "w") as archive:
            for name, value in members:
                content = io.BytesIO(str(value).encode())
                if name.endswith(("png", "jpg")):
                    Image.new("L", (4, 4), value).save(content := io.BytesIO(), "png")
                entry = tarfile.TarInfo(name)
                entry.size = len(content.getvalue())
                archive.addfile(entry, io.BytesIO(content.getvalue()))
        options = ("data.mean=0", "data.std=1", "data.val_fraction=0")
        return load("model=cnn", "data=webdataset", f"data.path={tmp_path}", *options)

    data = shard(("a.seg.png", 0), ("a.png", 255), ("a.cls", 0), ("a.png", 51), ("a.cls", 1))
    images, labels = data.train.batch(np.arange(len(data.train)), 0, 0)
    assert (images[:, 0, 0, 0].tolist(), labels.tolist()) == (pytest.approx([1, 0.2]), [0, 1])
    assert data.notes == ["ignored: the member .seg.png"]
    with pytest.raises(InputError, match="the images png, jpg"):
        shard(("a.png", 0), ("a.jpg", 0), ("a.cls", 0))


def test_a_torchvision_set_without_splits_holds_a_part_out(tmp_path):
    options = ("data.dataset=FakeData", "data.options={size: 20, image_size: [3, 4, 4]}")
    data = load("model=cnn", "data=torchvision", f"data.path={tmp_path}", *options)
    train, val = (one.batch(np.arange(len(one)), 0, 0)[0] for one in (data.train, data.val))
    assert (len(train), len(val)) == (18, 2)
    assert not any(torch.equal(one, other) for one in train for other in val)


def test_eval_samples_are_spread_over_the_set(tmp_path, new_run):
    """A model that cannot tell the two classes apart is right about one of them."""
    overrides = pictures(
        tmp_path / "images", {"train": 2, "val": 20}, lambda _: np.zeros((8, 8), "u1")
    )
    run = new_run().train(*overrides, "train.steps=1", "eval.samples=10", "loader.workers=0")
    assert (run.column("val_count"), run.column("val_accuracy")) == ([10], [0.5])


def test_tokens_per_s_leaves_out_padding(tmp_path, new_run):
    path = jsonl(tmp_path / "a.jsonl", [{"prompt": "ab", "response": "c"}] * 10)
    (row,) = new_run().train(*TINY, "data=jsonl", f"data.path={path}", "train.steps=1").rows()
    assert row["tokens_per_s"] == pytest.approx(4 * row["samples_per_s"])
