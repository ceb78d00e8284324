"""Writes one corpus in each format, and loads data as a run would."""

import csv
import gzip
import json
import struct

import numpy as np
import torch

from trainer.config.compose import compose
from trainer.data.formats import registry


def load(*overrides, context=12):
    return registry.load(
        compose(
            [*map(str, overrides), *[f"model.context={context}"] * ("model=cnn" not in overrides)]
        )
    )


def everything(source):
    return torch.stack(source.batch(np.arange(len(source)), 0, 0))


def jsonl(path, records, pack=bytes):
    path.write_bytes(pack("".join(json.dumps(record) + "\n" for record in records).encode()))
    return path


def write_csv(path, records, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(records[0]), **dialect)
        writer.writeheader()
        writer.writerows(records)
    return path


def classifier(folder, names=None, **options):
    """Saves a tiny BERT, with a head for `names` if given, and returns the overrides for it."""
    import transformers

    from testbed.hf_models import make_tiny

    auto = "AutoModelForSequenceClassification"
    options |= {"id2label": dict(enumerate(names))} if names else {}
    make_tiny(folder, "bert", auto if options else "AutoModelForMaskedLM", **options)
    words = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]", *map(str, range(50)), "007"]
    transformers.BertTokenizer(vocab={w: n for n, w in enumerate(words)}).save_pretrained(folder)
    return ("model=hf", f"model.path={folder}", f"model.auto_class={auto}")


def targets(source):
    return source.batch(np.arange(len(source)), 0, 0)[1].tolist()


def named_targets(data, source):
    return [data.info.labels[number] for number in targets(source)]


def headerless(path, tokens):
    np.asarray(tokens, "<u2").tofile(path)


def llmc(path, tokens, wide=False):
    header = struct.pack("<3i", *((20240801, 7) if wide else (20240520, 1)), len(tokens))
    path.write_bytes(
        header.ljust(1024, b"\0") + np.asarray(tokens, "<u4" if wide else "<u2").tobytes()
    )


def megatron(path, tokens):
    pieces = np.array_split(np.asarray(tokens, "<i4"), 3)
    lengths = np.array([len(piece) for piece in pieces], "<i4")
    offsets = 4 * (lengths.cumsum() - lengths).astype("<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, 3, 4)
    arrays = (lengths, offsets, np.arange(4, dtype="<i8"))
    path.with_suffix(".idx").write_bytes(header + b"".join(a.tobytes() for a in arrays))
    np.concatenate(pieces).tofile(path)


def npy(path, tokens):
    with path.open("wb") as file:
        np.save(file, np.asarray(tokens, np.int64))


def in_each_format(folder, documents, tokens, vocab_size):
    """Overrides by the format's name."""
    import datasets
    import pyarrow
    import pyarrow.parquet

    try:
        from compression import zstd
    except ImportError:
        from backports import zstd

    made = {}
    records = [{"id": n, "text": text} for n, text in enumerate(documents)]

    def place(name, kind, *more):
        (folder / name).mkdir()
        made[name] = (f"data={kind}", f"data.path={folder / name}", *more)
        return folder / name

    text = place("text", "text")
    for number, document in enumerate(documents):
        (text / f"{number:03}.txt").write_text(document, encoding="utf-8")
    for suffix, pack in (("", bytes), (".gz", gzip.compress), (".zst", zstd.compress)):
        shards = place(f"jsonl{suffix}", "jsonl")
        jsonl(shards / f"a.jsonl{suffix}", records[:2], pack)
        jsonl(shards / f"b.JSONL{suffix}", records[2:], pack)
    write_csv(place("csv", "csv") / "a.csv", records)
    write_csv(place("tsv", "csv") / "a.tsv", records, delimiter="\t")
    table = pyarrow.Table.from_pylist(records)
    pyarrow.parquet.write_table(table, place("parquet", "parquet") / "a.parquet", row_group_size=2)
    datasets.Dataset.from_list(records).save_to_disk(place("datasets", "hf"))
    for write in (headerless, llmc, megatron, npy):
        shards = place(write.__name__, "tokens", f"data.vocab_size={vocab_size}")
        # One shard is shorter than a sample.
        for number, shard in enumerate(np.split(np.asarray(tokens), [100, 105])):
            write(shards / f"{number}.bin", shard)
    llmc(place("llmc32", "tokens", f"data.vocab_size={vocab_size}") / "a.bin", tokens, wide=True)
    return made


def token_records(path, count=14, longest=15, seed=0):
    """Writes records of skewed lengths, each with a prompt that is not learnt, and returns them."""
    draw = np.random.default_rng(seed)
    records = []
    for _ in range(count):
        tokens = draw.integers(
            3, 250, min(longest, 2 + int(draw.exponential(longest / 3)))
        ).tolist()
        prompt = int(draw.integers(0, len(tokens)))
        records.append({"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]})
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return records
