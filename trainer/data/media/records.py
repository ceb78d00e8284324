"""Reads records with media into the cache, and makes `Data` of them. It decodes no media."""

import contextlib
import functools
import hashlib
import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.schema.data import JsonlConfig, RecordsConfig
from trainer.data import Data, DataInfo, LoadContext, cache, holdout
from trainer.data.broken import BrokenRecord, SkipReport, with_skip_reports
from trainer.data.files import File
from trainer.data.media import forms, items, survey
from trainer.data.media.chats import ChatSource
from trainer.data.media.items import AUDIO, IMAGE, Item
from trainer.data.media.processor import Processor
from trainer.data.media.speech import SpeechSource, labels_of
from trainer.data.media.stored import Examples, Sizes, Writer
from trainer.data.progress import ProgressBar
from trainer.data.text.documents import Table
from trainer.data.text.fields import Cells, Record
from trainer.data.text.labelled import pad_token
from trainer.data.text.messages import without_nulls
from trainer.data.text.tokenizers import MarkedTexts
from trainer.utils import urls
from trainer.utils.errors import InputError


def load(
    config: RecordsConfig, load_context: LoadContext, train: list[Table], val: list[Table]
) -> Data:
    """Loads the tables' records as chats, or for a model with a head as transcribed speech."""
    processor = _processor(config, load_context)
    head = load_context.head
    context = min(load_context.context, (head and head.target_positions) or load_context.context)
    located = survey.located(config, load_context, train + val)
    parts = _write(config, load_context, processor, train + val, located)
    roots = [places.folders[0] for places, _ in located]
    digests = [summary["digest"] for _, summary in parts[: len(train)]]
    described = json.dumps([digests, config.processor], sort_keys=True)
    fingerprint = hashlib.sha256(described.encode()).hexdigest()
    train_set = _examples(
        parts[: len(train)], train, roots[: len(train)], f"data.path={urls.public(config.path)}"
    )
    if val:
        val_set = _examples(parts[len(train) :], val, roots[len(train) :], "the validation data")
        fingerprint += " whole"
    else:
        trained, held = holdout.divide(len(train_set), config.val_fraction, config.val_from)
        train_set, val_set = replace(train_set, rows=trained), replace(train_set, rows=held)
        fingerprint += held.mark()
    notes = _about_lengths(train_set.sizes(), context)
    source: Any
    if head:
        source = SpeechSource(train_set, processor, context, head.start_token)
        opening = processor.decode(labels_of(processor, "", head.start_token)[:-1])
        notes += [f"each transcript begins with {opening}"] if opening else []
    else:
        source = ChatSource(train_set, processor, context, train_set.kinds())
        # A processor that refuses to mix records with and without media must do so now.
        has_media = np.any(list(train_set.counts().values()), axis=0)
        if has_media.any() and not has_media.all():
            source.batch(np.array([has_media.argmax(), has_media.argmin()]), 0, 0)
    info = DataInfo(
        fingerprint,
        processor.limit,
        shape=[context],
        tokenizer=processor.state(),
        files={table.name: digest for table, digest in zip(train, digests, strict=True)},
        pad_token=pad_token(load_context, processor) if head else None,
        processor=config.processor,
        has_chats=not head,
    )
    more = {} if head else {"kinds": val_set.kinds()}
    val_source = replace(source, examples=val_set, **more) if len(val_set) else None
    tokens = float(train_set.sizes().tokens.clip(max=context).mean())
    data = Data(source, val_source, info, costly=True, tokens_per_sample=tokens, notes=notes)
    return with_skip_reports(data, [summary for _, summary in parts])


def _processor(config: RecordsConfig, load_context: LoadContext) -> Processor:
    """The model's processor. It refuses the keys that only plain text has a use for."""
    model = load_context.tokenizer
    assert model
    given = {
        "tokenizer": config.tokenizer not in (None, model),
        "packing": config.packing not in ("auto", "none"),
        "mask_documents": config.mask_documents,
        "label": config.label,
        "text_pair": config.text_pair,
    }
    if key := next((key for key, is_set in given.items() if is_set), None):
        raise InputError(f"data.{key} does not go with records that have images or audio")
    processor = Processor(model, load_context.revision, config.processor)
    if not (load_context.head or processor.has_chat_template):
        raise InputError(
            f"model.path={model} has no chat template, which records with images or audio need; "
            "name an instruction-tuned model"
        )
    return processor


def _write(
    config: RecordsConfig,
    load_context: LoadContext,
    processor: Processor,
    tables: list[Table],
    located: list[tuple[items.Places, str]],
) -> list[cache.Part]:
    """Writes one part of the cache for each table."""

    def write(number: int, folder: Path, progress: ProgressBar) -> dict[str, Any]:
        report = SkipReport(config.skip_broken)
        places, _ = located[number]
        reader = _Reader(config, load_context, processor, report, places)
        with contextlib.ExitStack() as stack:
            writer = Writer(folder, stack, places.folders[0])
            for line, stored in tables[number].convert(reader, report, progress.section()):
                writer.add(line, *stored)
        return vars(report) | {"digest": writer.digest.hexdigest()}

    names = (config.records, config.text, config.prompt, config.response, config.messages)
    shared = [names, config.skip_broken, bool(load_context.head), processor.identity()]
    entries = [
        cache.entry(config.cache, "media", [table.place, table.name, table.stamp, stamp, shared])
        for table, (_, stamp) in zip(tables, located, strict=True)
    ]
    return cache.build(entries, [one.size for one in tables], write, "reading", load_context.beat)


class _Reader:
    """Turns one table's records into what the cache holds."""

    def __init__(
        self,
        config: RecordsConfig,
        load_context: LoadContext,
        processor: Processor,
        report: SkipReport,
        places: items.Places,
    ) -> None:
        self.config = config
        self.head = load_context.head
        self.beat = load_context.beat
        self.processor = processor
        self.places = places
        self._chat = forms.ChatBuilder(config, processor, report)
        self._transcript = functools.partial(forms.transcript, config=config, report=report)

    def __call__(self, record: Record) -> tuple[MarkedTexts, dict[str, list[Item]], Sizes]:
        self.beat()
        # Arrow gives each object the keys of all the others, with null.
        if not isinstance(self.config, JsonlConfig) and not isinstance(record, Cells):
            record = without_nulls(record)
        given = forms.media_in(record)
        if self.head:
            return self._speech(record, given)
        texts = self._chat(record, given)
        prompt = list(itertools.takewhile(lambda one: not one[1], texts))
        whole, before = ("".join(text for text, _ in some) for some in (texts, prompt))
        opening = 0 if self.processor.is_opened(whole) else len(self.processor.opening)
        tokens, first = (opening + len(self.processor.encode(text)) for text in (whole, before))
        media = {}
        for kind, values in given.items():
            placeholder = self.processor.placeholders[kind]
            # What follows the last answer teaches nothing.
            media[kind], sizes = self._checked(kind, values[: whole.count(placeholder)])
            added = [self.processor.tokens_of(kind, size) for size in sizes]
            tokens += sum(added)
            first += sum(added[: before.count(placeholder)])
        counts = (len(media.get(kind, ())) for kind in (IMAGE, AUDIO))
        return texts, media, Sizes(tokens, first, *counts)

    def _speech(
        self, record: Record, given: dict[str, list[Any]]
    ) -> tuple[MarkedTexts, dict[str, list[Item]], Sizes]:
        assert self.head
        if list(given) != [AUDIO] or len(given[AUDIO]) != 1:
            raise BrokenRecord("it needs one clip in the field audio, and no other media")
        text = self._transcript(record)
        clips, _ = self._checked(AUDIO, given[AUDIO])
        tokens = len(labels_of(self.processor, text, self.head.start_token))
        return [(text, True)], {AUDIO: clips}, Sizes(tokens, 0, 0, 1)

    def _checked(self, kind: str, values: list[Any]) -> tuple[list[Item], list[tuple[int, ...]]]:
        """The items with their sizes. Those to be skipped have to be known before training."""
        rate, window = self.processor.rate, self.processor.window
        found = [items.item_of(kind, value, self.places) for value in values]
        sizes = [items.measure(kind, item, rate) for item in found]
        for item, size in zip(found, sizes, strict=True):
            if kind == AUDIO and 0 < window < size[0]:
                raise BrokenRecord(
                    f"{items.name(kind, item)} lasts {size[0] / rate:.2f} s, and the model hears "
                    f"only {window / rate:g} s"
                )
            if self.config.skip_broken:
                items.decode(kind, item, rate)
        return found, sizes


def _examples(
    parts: list[cache.Part], tables: list[Table], roots: list[File], what: str
) -> Examples:
    examples = Examples.of(parts, [table.place for table in tables], roots)
    if not len(examples):
        first = next((summary["first"] for _, summary in parts if summary["first"]), None)
        raise InputError(f"{what} {f'has only broken records: {first}' if first else 'is empty'}")
    return examples


def _about_lengths(sizes: Any, context: int) -> list[str]:
    """Says how many records are cut, and refuses a context that leaves nothing to learn."""
    idle = int((sizes.prompt >= context).sum())
    if idle == len(sizes.prompt):
        raise InputError(
            f"nothing in data.path is left to learn within the context of {context}: with their "
            f"media, records have up to about {sizes.tokens.max():,} tokens; raise model.context, "
            "or make the images smaller with data.processor"
        )
    cut = int((sizes.tokens > context).sum())
    also = f"; {idle:,} sample(s) then have nothing to learn" if idle else ""
    note = f"about {cut:,} record(s) exceed the context of {context} and are cut{also}"
    return [note] if cut else []
