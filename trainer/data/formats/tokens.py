"""Token files, read where they lie."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from trainer.config.schema.data import TokensConfig
from trainer.data import Data, DataInfo, LoadContext, files, survey
from trainer.data.broken import first_few
from trainer.data.files import File
from trainer.data.remote import RemoteFile, ahead, listing, node_cache
from trainer.data.text import sequences, token_files, tokenizers
from trainer.data.text.sequences import Sequences
from trainer.data.text.stream import FileArray, Stream
from trainer.utils import urls
from trainer.utils.errors import InputError

_PATTERNS = ("**/*.bin", "**/*.npy", "**/*.idx")
_INDEX = re.compile(r"(?i)[-_](doc(ument)?|sample|shuffle|dataset)_(idx|index)\.npy$")
_MASK = re.compile(r"(?i)(labels?|loss)[-_]mask")
# Up to `_CHECKED_WHOLE` tokens, start-up checks them all. Of more, it checks about `_SAMPLES`
# stretches of `_SAMPLE_LENGTH` tokens.
_CHECKED_WHOLE = 1 << 24
_SAMPLES = 1024
_SAMPLE_LENGTH = 1024


def load(config: TokensConfig, load_context: LoadContext) -> Data:
    """Checks the token files that the config names, and cuts them into samples."""
    if config.tokenizer == "char":
        raise InputError("data.tokenizer=char needs the text; for token files set data.vocab_size")
    try:
        name = config.tokenizer or load_context.tokenizer
        tokenizer = tokenizers.named(name, load_context) if name else None
    except InputError:
        if config.tokenizer or not config.vocab_size:
            raise
        tokenizer = None  # A model's folder need not have one.
    vocab_size = config.vocab_size or (tokenizer.limit if tokenizer else load_context.vocab_size)
    if not vocab_size:
        raise InputError("data.vocab_size is not set; token files do not say it, GPT-2's is 50257")
    path = _expand_megatron_prefix("data.path", config.path, config)
    val_path = _expand_megatron_prefix("data.val_path", config.val_path, config)
    config = replace(config, path=path or "", val_path=val_path)
    train_files, val_files = files.splits(config, load_context, _PATTERNS)
    train, digests = _checked(train_files, config, vocab_size, load_context)
    val, val_digests = _checked(val_files, config, vocab_size, load_context)
    for shard, digest in zip(train + val, digests + val_digests, strict=True):
        load_context.versions[str(shard.path)] = digest
    info = DataInfo(
        xxhash.xxh3_128_hexdigest(" ".join(d.partition("@")[0] for d in digests).encode()),
        vocab_size,
        shape=[load_context.context],
        tokenizer=tokenizer.state() if tokenizer else None,
        files=dict(zip(files.names([shard.path for shard in train]), digests, strict=True)),
    )

    closing = None
    if config.mask_documents:
        closing = _closing_token(tokenizer, Stream(train, vocab_size), load_context)

    def windows(shards: list[FileArray]) -> Sequences:
        stream = Stream(shards, vocab_size)
        return Sequences(stream, None, load_context.context, 0, len(stream), closing_token=closing)

    data = sequences.split(config, windows(train), windows(val) if val else None, info)
    # Requests would take the interpreter from the training thread.
    data.costly = isinstance(train[0].path, RemoteFile)
    return data


def _closing_token(
    tokenizer: tokenizers.Tokenizer | None, train: Stream, load_context: LoadContext
) -> int:
    """The token that ends each document, since token files do not mark documents otherwise."""
    if not tokenizer or not tokenizer.closing:
        raise InputError(
            "data.mask_documents has to know which token ends a document in token files; "
            "set data.tokenizer to a tokenizer that has an end-of-text token"
        )
    (closing,) = tokenizer.closing
    count = min(len(train), _SAMPLES * _SAMPLE_LENGTH)
    if closing not in train.rows(np.zeros(1, np.int64), count):
        load_context.note(
            f"data.mask_documents ends documents at the token {closing}, "
            f"which is not among the first {count:,} tokens"
        )
    return closing


def _expand_megatron_prefix(key: str, place: str | None, config: TokensConfig) -> str | None:
    """The `.idx` file that `place` stands for, as Megatron names a pair of files by its prefix."""
    if not place:
        return place
    if not urls.protocol_of(place):
        index = f"{urls.as_path(place)}.idx"
        return index if Path(index).expanduser().is_file() else place
    base, query = urls.split_query(place)
    root = listing.at(key, place, config)
    # Neither a pattern nor a folder, nor the name of a bucket or a host.
    may_be_prefix = re.fullmatch(r"\w+://[^/]+/[^*?[{]*[^*?[{/]", base)
    is_prefix = may_be_prefix and listing.lookup(RemoteFile(f"{base}.idx{query}", root.access))
    return f"{base}.idx{query}" if is_prefix else place


def _checked(
    found: list[File], config: TokensConfig, vocab_size: int, load_context: LoadContext
) -> tuple[list[FileArray], list[str]]:
    """The tokens in these files, and their digests. A `.bin` and its `.idx` make one shard."""
    listed = {str(file): file for file in found}
    tokens = _without_indexes(found, load_context)
    paths = list(dict.fromkeys(token_files.data_file(file, listed) for file in tokens))

    def of_each(look: Callable[[int], Any], *key: Any) -> list[Any]:
        """What takes requests is done once, by all ranks between them."""
        if not (paths and isinstance(paths[0], RemoteFile)):
            return list(map(look, range(len(paths))))
        findings = survey.of_each(
            paths, lambda n: (look(n), b""), config.cache, [*key], "checking", load_context.beat
        )
        return [value for value, _ in findings]

    # As one digest, because it goes into the key of each part.
    indexes = _hashed([files.stamp(file) for file in found if file.suffix.lower() == ".idx"])
    layouts = of_each(
        lambda n: token_files.examine(paths[n], config.dtype, listed),
        "headers",
        config.dtype,
        indexes,
    )
    shards = [FileArray.of(path, *one) for path, one in zip(paths, layouts, strict=True)]
    total = sum(shard.length for shard in shards)
    digests = of_each(
        lambda n: _digest(shards[n], total, vocab_size),
        "digests",
        _hashed(layouts),
        total,
        vocab_size,
    )
    return shards, digests


def _without_indexes(found: list[File], load_context: LoadContext) -> list[File]:
    """Drops the index arrays that other trainers leave beside tokens."""
    if mask := next((file for file in found if _MASK.search(file.name)), None):
        raise InputError(
            f"{mask} says which tokens to learn, and data=tokens learns all; "
            "give such data as records with input_ids and labels"
        )
    tokens = [file for file in found if not _INDEX.search(file.name)]
    if indexes := [file.name for file in found if _INDEX.search(file.name)]:
        if not tokens:
            raise InputError(
                f"{indexes[0]} is an index that Megatron has cached, and holds no tokens"
            )
        load_context.note(f"ignored, as Megatron's cached indexes: {first_few(indexes)}")
    return tokens


def _hashed(value: list[Any]) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())


def _digest(shard: FileArray, total: int, vocab_size: int) -> str:
    """Hashes one shard of a corpus of `total` tokens, and refuses tokens beyond the vocabulary.

    A large corpus is only sampled, so that any size takes the same time.
    """
    stream = Stream([shard], vocab_size)
    digest = xxhash.xxh3_64(b"%d" % shard.length)
    if whole := total <= _CHECKED_WHOLE or shard.length <= _SAMPLE_LENGTH:
        width = min(shard.length, 1 << 16)
        starts = np.arange(0, shard.length, width)
    else:
        gaps = max(1, _SAMPLES * shard.length // total)
        width = _SAMPLE_LENGTH
        starts = np.arange(gaps + 1) * (shard.length - width) // gaps
    if whole and isinstance(file := shard.path, RemoteFile) and file.access.node_cache_gib:
        # In blocks, from which the node's cache then serves the samples too.
        for block in ahead.request(node_cache.blocks(file, 0, file.size)).values():
            block.result()
    with ahead.using(ahead.request(stream.ranges(starts, width))):
        for start in starts[:, None]:
            digest.update(stream.rows(start, width).data)
    return digest.hexdigest() + ("" if whole else f"@{shard.version}")
