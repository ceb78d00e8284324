"""What a stream gives, from its start and from any place in it."""

import codecs
import json
import os
import random
from collections import Counter

import datasets
import numpy as np
import pytest
from datasets.distributed import split_dataset_by_node
from testbed.corpora import everything, jsonl, load, token_records
from testbed.stores import WebServer
from testbed.streams import SMALL_POOLS, decoded, reading, streamed, texts, write_shards

from trainer.config.compose import compose
from trainer.data.formats import registry
from trainer.utils.errors import InputError, Stale

DOCUMENTS = texts(300)
WHOLE = (*SMALL_POOLS, "data.val_fraction=0")


def stream_of(folder, kind, documents=DOCUMENTS, *more):
    name, _, suffix = kind.partition(":")
    if suffix == "saved":
        datasets.Dataset.from_dict({"text": documents}).save_to_disk(folder / "data")
    else:
        write_shards(folder / "data", documents, suffix or name)
        if name == "hf":
            next((folder / "data").glob("1.*")).unlink()  # It takes no empty file.
    return load(f"data={name}", f"data.path={folder / 'data'}", *(more or WHOLE))


KINDS = ["jsonl", "jsonl:jsonl.gz", "parquet", "hf:jsonl", "hf:parquet", "hf:saved"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_epoch_has_every_record_once_and_any_place_resumes_exactly(kind, tmp_path):
    source = stream_of(tmp_path, kind).train
    with reading(source) as take:
        batches = [take(start, start + 50) for start in range(0, 900, 50)]
    seen = [text for (inputs, _), _ in batches for text in decoded(inputs)]
    epochs = [seen[start : start + 300] for start in (0, 300, 600)]
    assert all(sorted(epoch) == sorted(DOCUMENTS) for epoch in epochs)
    assert len({tuple(order) for order in (*epochs, DOCUMENTS)}) == 4
    assert streamed(source, 50, seed=1) != seen[:50]
    for number in (1, 5, 6, 10):
        place = batches[number][1]
        assert streamed(source, 300, 50 * number, place=place) == seen[50 * number :][:300]


@pytest.mark.parametrize("context", [5, 700])
def test_windows_of_joined_records_lose_no_token_between_pools(context, tmp_path):
    """The larger context spans several pools."""
    write_shards(tmp_path / "data", DOCUMENTS)
    overrides = ("data=jsonl", f"data.path={tmp_path / 'data'}", *WHOLE, "data.packing=concat")
    data = load(*overrides, context=context)
    assert data.targets_per_sample == context
    corpus = "".join(f"{text}\n" for text in DOCUMENTS).encode()
    count = (len(corpus) - 1) // context
    with reading(data.train) as take:
        batches = [take(start, start + 1) for start in range(count + 3)]
    rows = [batch for batch, _ in batches]
    assert all(inputs[0, 1:].tolist() == targets[0, :-1].tolist() for inputs, targets in rows)
    seen = Counter(token for inputs, _ in rows[:count] for token in inputs[0].tolist())
    assert not seen - Counter(corpus)
    assert (Counter(corpus) - seen).total() == len(corpus) - count * context
    for start in (count // 2, count):
        with reading(data.train, batches[start][1]) as take:
            (inputs, _), _ = take(start, start + 3)
        assert inputs.tolist() == [one[0].tolist() for one, _ in rows[start : start + 3]]


def test_streamed_samples_are_those_of_the_same_records_tokenised_beforehand(tmp_path, tiny_llama):
    chats = [
        {"messages": [{"role": "user", "content": f"lap {n}"}, {"role": "assistant", "content": a}]}
        for n, a in enumerate(["box", "fuel this lap", "green flag " * 30] * 9)
    ]
    jsonl(tmp_path / "chats.jsonl", chats)
    token_records(tmp_path / "tokens.jsonl", 40, longest=60)
    for name, more in (("chats", [f"data.tokenizer={tiny_llama}"]), ("tokens", [])):
        overrides = ("data=jsonl", f"data.path={tmp_path / name}.jsonl", *more, *WHOLE)
        before = load(*overrides, "data.streaming=false", context=48).train
        notes = []
        with reading(load(*overrides, context=48).train, notes=notes) as take:
            (inputs, targets), _ = take(0, len(before))
        rows = sorted(zip(inputs.tolist(), targets.tolist(), strict=True))
        assert rows == sorted(zip(*everything(before).tolist(), strict=True))
        assert any("exceed the context" in note for note in notes)


def test_packed_records_stay_whole_and_apart(tmp_path):
    write_shards(tmp_path / "data", DOCUMENTS)
    overrides = ("data.packing=whole", "data.mask_documents=true")
    source = load("data=jsonl", f"data.path={tmp_path / 'data'}", *WHOLE, *overrides, context=40)
    seen = []
    with reading(source.train) as take:
        for position in range(300):
            (inputs, targets), _ = take(position, position + 1)
            starts = np.flatnonzero(source.train.document_starts(np.array([position]), 0))
            row = bytes(inputs[0].tolist()).rstrip(b"\0")
            assert starts.tolist() == [n for n, byte in enumerate(row) if byte == ord("#")]
            assert ord("#") not in targets
            if len(seen := seen + row.decode().splitlines()) >= 300:
                break
    assert position < 100
    assert sorted(seen) == sorted(DOCUMENTS)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "hf:jsonl"])
def test_held_out_records_are_never_trained_on(kind, tmp_path):
    data = stream_of(tmp_path, kind, DOCUMENTS, *SMALL_POOLS)
    held = decoded(everything(data.val)[0])
    assert len(held) == 30
    assert sorted(streamed(data.train, 540) + 2 * held) == sorted(2 * DOCUMENTS)


SAVED_AS = {
    "bom": lambda raw: codecs.BOM_UTF8 + raw,
    "crlf": lambda raw: raw.replace(b"\n", b"\r\n"),
    "cr": lambda raw: raw.replace(b"\n", b"\r"),
    "utf16": lambda raw: raw.decode().encode("utf-16"),
    "blank_lines": lambda raw: b"\n" + raw.replace(b"\n", b"\n\n")[:-2],
    "long_lines": lambda raw: raw.replace(b'"id": 7,', b'"id": 7,' + b" " * 50_000),
    "array": lambda raw: b"[" + raw.strip().replace(b"\n", b",\n") + b"]",
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_file_as_people_save_it_streams_every_record_once(how, tmp_path):
    file = jsonl(tmp_path / "a.json", [{"id": n, "text": t} for n, t in enumerate(DOCUMENTS)])
    file.write_bytes(SAVED_AS[how](file.read_bytes()))
    source = load("data=jsonl", f"data.path={file}", *WHOLE).train
    assert sorted(streamed(source, 600)) == sorted(2 * DOCUMENTS)


def test_a_broken_record_is_named_and_can_be_left_out_without_changing_the_order(tmp_path):
    records = [{"text": text} for text in texts(9000)]
    records[8500] = {"text": None}
    overrides = ("data=jsonl", f"data.path={jsonl(tmp_path / 'a.jsonl', records)}", *WHOLE)
    overrides += ("data.shuffle_kib=16",)
    seen = []
    message = r"a.jsonl, byte \d+: the field text is missing; set data.skip_broken"
    with reading(load(*overrides).train) as take, pytest.raises(InputError, match=message):
        for start in range(0, 9000, 10):
            (inputs, _), place = take(start, start + 10)
            seen += decoded(inputs)
    notes = []
    source = load(*overrides, "data.skip_broken=true").train
    last = len(seen) - 10
    seen[last:] = streamed(source, 8999 - last, last, place=place, notes=notes)
    assert Counter(seen) == Counter(filter(None, (record["text"] for record in records)))
    assert any(note.startswith("left out 1 broken record(s) so far") for note in notes)


def test_a_file_that_changes_is_named_while_it_is_read_and_at_a_resume(tmp_path):
    data = stream_of(tmp_path, "jsonl:jsonl.gz", texts(20_000))
    with reading(data.train) as take:
        _, place = take(5000, 5001)
    file = tmp_path / "data" / "4.jsonl.gz"
    before = file.stat()
    other = write_shards(tmp_path / "other", texts(20_000, "%"), "jsonl.gz")
    file.write_bytes((other / file.name).read_bytes())
    with pytest.raises(Stale, match=r"4\.jsonl\.gz has changed"):
        streamed(data.train, 1, 5000, place=place)
    # As if the size were the same too.
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    again = load("data=jsonl", f"data.path={file.parent}", *WHOLE).train
    assert again.fingerprint != data.train.fingerprint
    with pytest.raises(InputError, match=r"4\.jsonl\.gz no longer gives the same records"):
        streamed(again, 1, 5000, place=place)


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_an_epoch_fetches_the_data_once_and_a_resume_only_what_lies_ahead(kind, tmp_path):
    draw = np.random.default_rng(0)
    records = [{"text": draw.bytes(200).hex()} for _ in range(10_000)]
    folder = tmp_path / "data"
    folder.mkdir()
    for number in range(4):
        if kind == "jsonl":
            jsonl(folder / f"{number}.jsonl", records[number::4])
        else:
            table = datasets.Dataset.from_list(records[number::4])
            table.to_parquet(folder / f"{number}.parquet", batch_size=100)
    size = sum(file.stat().st_size for file in folder.iterdir())
    with WebServer(folder) as server:
        overrides = (f"data={kind}", f"data.path={server.url}/", *WHOLE, "data.lanes=1")
        source = load(*overrides, "data.shuffle_kib=64").train
        with reading(source, end=10_000) as take:
            places = [take(start, start + 100)[1] for start in range(0, 10_000, 100)]
        assert size < server.bytes < 1.2 * size
        server.bytes = 0
        with reading(source, places[90]) as take:
            take(9000, 9010)
        assert server.bytes < size / 6


def of_object(dataset, *overrides):
    keys = ("data._target_=__main__.made", "data.lanes=4", "data.shuffle_kib=1")
    return registry.load(compose([*keys, "model.context=12", *overrides]), dataset)


def sharded(count=300):
    return datasets.Dataset.from_dict({"text": texts(count)}).to_iterable_dataset(num_shards=6)


PIPELINES = {
    "shuffled": lambda: sharded().shuffle(seed=1, buffer_size=20),
    "skipped": lambda: sharded().skip(70),
    "taken_after_a_shuffle": lambda: sharded().shuffle(seed=1, buffer_size=20).take(200),
    "mapped": lambda: sharded().map(
        lambda b: {"text": b["text"][::2]}, batched=True, batch_size=10
    ),
    "by_index": lambda: sharded().filter(lambda _, index: index >= 40, with_indices=True),
    "interleaved": lambda: datasets.interleave_datasets([sharded(), sharded(90)], [0.7, 0.3], 1),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_streaming_data_set_from_python_gives_what_plain_iteration_gives(name):
    dataset = PIPELINES[name]()
    expected = [record["text"] for record in dataset]
    data = of_object((dataset, sharded(20)))
    assert decoded(everything(data.val)[0].reshape(1, -1))[0].split("\n") == texts(20)
    corpus = "".join(f"{text}\n" for text in expected).encode()
    count = (len(corpus) - 1) // 12
    with reading(data.train) as take:
        batches = [take(start, start + 1) for start in range(count)]
    rows = [inputs[0].tolist() for (inputs, _), _ in batches]
    assert not Counter(token for row in rows for token in row) - Counter(corpus)
    with reading(data.train, batches[count // 2][1]) as take:
        assert take(count // 2, count)[0][0].tolist() == rows[count // 2 :]


@pytest.mark.parametrize("times", [3, None])
def test_a_record_that_is_held_out_is_not_trained_on_when_it_comes_again(times):
    data = of_object(sharded(100).repeat(times), "data.packing=none")
    held = set(decoded(everything(data.val)[0]))
    assert len(held) == 10
    assert set(streamed(data.train, 900)) == set(texts(100)) - held


def test_a_data_set_that_could_not_resume_is_refused_at_the_start():
    with pytest.raises(InputError, match="shuffled or interleaved without a seed"):
        of_object(sharded().shuffle())
    with pytest.raises(InputError, match="gives other records each time"):
        of_object(sharded().map(lambda _: {"text": str(random.random())}))


@pytest.mark.parametrize("kind", ["jsonl:jsonl.gz", "parquet", "hf:parquet"])
def test_the_rest_of_a_damaged_file_is_named_and_can_be_left_out(kind, tmp_path):
    documents = texts(30_000)
    name, _, suffix = kind.partition(":")
    folder = write_shards(tmp_path / "data", documents, suffix or name)
    next(folder.glob("1.*")).unlink()
    file = next(folder.glob("4.*"))
    raw = file.read_bytes()
    middle = len(raw) // 8
    file.write_bytes(
        raw[:middle] if "gz" in kind else raw[:middle] + bytes(999) + raw[middle + 999 :]
    )
    overrides = (f"data={name}", f"data.path={folder}", *WHOLE, "data.shuffle_kib=64")
    with pytest.raises(InputError, match=r"the rest of .*(4\.|shard 3).*data\.skip_broken=true"):
        streamed(load(*overrides).train, 30_000)
    seen = streamed(load(*overrides, "data.skip_broken=true").train, 30_000)
    assert set(documents[:15_000]) < set(seen) < set(documents)


def test_an_endless_validation_stream_gives_its_first_records():
    page = datasets.Dataset.from_dict({"text": ["box " * 2**18]}).to_iterable_dataset()
    data = of_object((sharded(), page.repeat(None)))
    assert "for validation: the first 16 of its records" in data.notes
    assert len(data.val) == -(-(16 * (2**20 + 1) - 1) // 12)


def test_a_data_set_in_a_store_is_read_as_its_files_are(tmp_path):
    folder = write_shards(tmp_path / "data", DOCUMENTS, "parquet")
    with WebServer(folder) as server:
        for streaming in ("data.streaming=true", "data.streaming=false"):
            remote = load("data=hf", f"data.path={server.url}/", streaming)
            local = load("data=parquet", f"data.path={folder}", streaming)
            assert remote.info.fingerprint == local.info.fingerprint


def test_a_saved_data_set_is_read_by_its_url():
    saved = datasets.Dataset.from_dict({"text": DOCUMENTS})
    saved.save_to_disk("memory://saved/tiny")
    data = load("data=hf", "data.path=memory://saved/tiny", *WHOLE, "data.streaming=false")
    assert decoded(everything(data.train)[0]) == DOCUMENTS


def test_records_that_were_split_by_node_are_dealt_out_by_the_lanes_instead():
    whole, half = (
        of_object(one).info.fingerprint
        for one in (sharded(), split_dataset_by_node(sharded(), 1, 2))
    )
    assert whole == half


def test_a_resume_does_not_map_the_records_before_its_place_again(tmp_path):
    def noted(record):
        with (tmp_path / "mapped").open("a") as file:
            file.write(json.dumps(record) + "\n")
        return record

    source = of_object(sharded(20_000).skip(1).map(noted)).train
    with reading(source) as take:
        _, place = take(5000, 5001)
    (tmp_path / "mapped").unlink()
    with reading(source, place) as take:
        take(5000, 5001)
    assert len((tmp_path / "mapped").read_text().splitlines()) < 1000


def test_a_data_set_whose_connection_drops_is_read_again_from_its_place(tmp_path):
    def flaky(record):
        marker = tmp_path / record["text"]
        if os.getpid() != parent and record["text"][1:4] in ("70 ", "200") and not marker.exists():
            marker.touch()
            raise ConnectionResetError("reset by peer")
        return record

    parent = os.getpid()
    rows = []
    for dataset in (sharded(), sharded().map(flaky)):
        with reading(of_object(dataset).train) as take:
            rows.append(take(0, 200)[0][0].tolist())
    assert rows[0] == rows[1]
    assert len(list(tmp_path.iterdir())) == 2


def test_what_needs_all_records_first_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a stream does not go with data\.tokenizer=char"):
        stream_of(tmp_path, "jsonl", DOCUMENTS, *WHOLE, "data.tokenizer=char")
