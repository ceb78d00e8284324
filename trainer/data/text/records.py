"""Reads tables of records as documents, in the form that their first record has."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trainer.config.schema.data import HFDataConfig, ParquetConfig, RecordsConfig
from trainer.data import Data, LoadContext
from trainer.data.broken import BrokenRecord, SkipReport
from trainer.data.text import corpus, examples, forms, tokenizers
from trainer.data.text.documents import Document, DocumentSource, ReadContext, Table
from trainer.data.text.fields import Record
from trainer.data.text.forms import Form
from trainer.data.text.messages import without_nulls
from trainer.utils.errors import InputError


def field_names(config: RecordsConfig, load_context: LoadContext) -> set[str]:
    """The names of all fields that a record may be read by."""
    head = load_context.head
    choices = examples.candidates(config, head.auto_class) if head else forms.candidates(config)
    return {name for choice in choices for name in choice.used() if name}


def load(
    config: RecordsConfig, load_context: LoadContext, train: list[Table], val: list[Table]
) -> Data:
    """Finds the form of the tables' records, and loads them as documents."""
    return RecordReader.of(config, load_context, train).load(config, load_context, train, val)


@dataclass(frozen=True)
class RecordReader:
    """Makes documents of the records of one data set."""

    form: Form
    is_arrow: bool

    @classmethod
    def of(
        cls, config: RecordsConfig, load_context: LoadContext, tables: list[Table]
    ) -> "RecordReader":
        """The reader for the form that the tables' first records have."""
        if config.label or config.text_pair:
            raise InputError(
                f"data.label and data.text_pair are for classifiers; {forms.CLASSIFIER}"
            )
        is_arrow = isinstance(config, ParquetConfig | HFDataConfig)
        return cls(_detect_form(config, load_context, tables), is_arrow)

    @property
    def columns(self) -> list[str] | None:
        """Other columns cannot change what plain text teaches, so they need not be read."""
        return self.form.fields if self.form.kind == "text" else None

    def builder(
        self, tokenizer: tokenizers.Tokenizer, report: SkipReport
    ) -> Callable[[Record], Document]:
        """A function that makes a document of a record, or raises `BrokenRecord`."""
        make = forms.DocumentBuilder(self.form, tokenizer, report)
        if self.form.kind == "chat" and self.is_arrow:
            # Arrow gives each object the keys of all the others, with null.
            return lambda record: make(without_nulls(record))
        return make

    def load(
        self,
        config: RecordsConfig,
        load_context: LoadContext,
        train: list[Table],
        val: list[Table],
        tokenizer: tokenizers.Tokenizer | None = None,
    ) -> Data:
        """Tokenises and packs the tables' records."""
        trained, held = ([self._source(table) for table in tables] for tables in (train, val))
        kind = self.form.kind
        return corpus.load(config, load_context, trained, held, kind, config.skip_broken, tokenizer)

    def _source(self, table: Table) -> DocumentSource:
        read = functools.partial(self._documents, table)
        return DocumentSource(table.name, [table.stamp, self.form.fields], table.size, read)

    def _documents(self, table: Table, read_context: ReadContext) -> Iterator[Document]:
        report = read_context.skip_report
        if self.columns and self.is_arrow:
            for _, first in itertools.islice(table.rows(None, lambda _: None), 1):
                for name in sorted(first.keys() - self.form.used()):
                    report.ignore(f"the field {name}")
        make = self.builder(read_context.tokenizer, report)
        for _, document in table.convert(make, report, read_context.on_progress, self.columns):
            yield document


def _detect_form(config: RecordsConfig, load_context: LoadContext, tables: list[Table]) -> Form:
    """The form of the first record that fits one, among the first 100."""
    choices = forms.candidates(config)
    found = ""
    remedy = "name the right ones in data.text, data.prompt and data.response, or data.messages"
    rows = ((table, *row) for table in tables for row in table.rows(None, lambda _: None))
    for table, number, record in itertools.islice(rows, 100):
        if isinstance(record, BrokenRecord):
            if not config.skip_broken:
                break
            continue
        for form in choices:
            if not form.fits(record):
                continue
            if not _lacks_chat_template(form, record, choices, config, load_context):
                return form
        if not found and {"chosen", "rejected"} <= record.keys():
            remedy = f"train on preferences with examples/recipes/dpo.py, or {remedy}"
        found = found or f"{table.place} {number} has the fields {', '.join(list(record)[:20])}"
    if found:
        raise InputError(f"{found}; {remedy}")
    return choices[0]


def _lacks_chat_template(
    form: Form,
    record: Record,
    choices: list[Form],
    config: RecordsConfig,
    load_context: LoadContext,
) -> bool:
    """Whether a chat form is passed over, because the tokenizer has no chat template.

    That happens only if the record is also a pair or a text, and it is then read as that.
    """
    if form.kind != "chat" or form.fields == [config.messages]:
        return False
    if not any(other.kind != "chat" and other.fits(record) for other in choices):
        return False
    name = corpus.tokenizer_name(config, load_context)
    return (
        name not in ("byte", "char") and not tokenizers.named(name, load_context).has_chat_template
    )
