"""Which example a record becomes, for each Auto class that is no causal language model."""

import re
from typing import Any, NamedTuple

import numpy as np

from trainer.config.schema.data import RecordsConfig
from trainer.data import IGNORE, HeadFacts, auto_classes
from trainer.data.broken import BrokenRecord, SkipReport
from trainer.data.text.fields import LIMIT, TOO_LONG, Cells, Record, field, segments, typed
from trainer.data.text.labelled import Example

TOKENISED = "input_ids"
_WITH_TOKENS = ("attention_mask", "token_type_ids")
# The fields of GLUE, CoNLL and the usual summarisation sets.
_TEXTS = (
    ["sentence1", "sentence2"],
    ["premise", "hypothesis"],
    ["question1", "question2"],
    ["question", "sentence"],
    ["sentence"],
)
_SOURCES_AND_TARGETS = (("document", "summary"), ("article", "highlights"), ("text", "summary"))
# These styles of labels go together, because JSON may write the score 5.0 as 5.
SCORES = {"numbers", "1 value(s)"}
# float32, in which labels are cached, holds every whole number below this.
_MOST_CLASSES = 1 << 24
NUMBER = re.compile(r"\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?\s*")


class Fields(NamedTuple):
    """The fields that each record must have: its input, and its labels if it brings any."""

    inputs: list[str]
    label: str | None

    def fits(self, record: Record) -> bool:
        """Whether `record` has all of them."""
        return all(
            record.get(name) is not None for name in filter(None, (*self.inputs, self.label))
        )

    def used(self) -> set[str | None]:
        """Their names, and those that are read where a record has them."""
        return {*self.inputs, self.label, *(_WITH_TOKENS if self.inputs == [TOKENISED] else ())}


def candidates(config: RecordsConfig, auto_class: str) -> list[Fields]:
    """The fields that the config leaves open, the likeliest first."""
    if auto_class == auto_classes.SEQ2SEQ:
        responses = [config.response] if config.response else ["response", "completion"]
        own = [Fields([config.prompt], response) for response in responses]
        if config.prompt != "prompt" or config.response:
            return own
        usual = [Fields([source], target) for source, target in _SOURCES_AND_TARGETS]
        return [Fields([TOKENISED], "labels"), *own, *usual]
    inputs = [[config.text, *filter(None, [config.text_pair])]]
    is_open = inputs == [["text"]]
    if auto_class == auto_classes.MASKED:
        tokenised = [Fields([TOKENISED], "labels"), Fields([TOKENISED], None)] if is_open else []
        return [*tokenised, Fields(inputs[0], None)]
    by_token = auto_class == auto_classes.TOKENS
    if is_open:
        others = [["tokens"], ["words"]] if by_token else [["text", "text_pair"], *_TEXTS]
        inputs = [[TOKENISED], *others[:1], *inputs, *others[1:]]
    labels = ["labels", "label", *(["ner_tags", "tags"] if by_token else [])]
    return [
        Fields(names, label)
        for names in inputs
        for label in ([config.label] if config.label else labels)
    ]


class ExampleBuilder:
    """Makes examples of one table's records, and keeps track of the labels that it has met."""

    def __init__(
        self, fields: Fields, head: HeadFacts, tokenizer: Any, context: int, report: SkipReport
    ) -> None:
        self.fields = fields
        self.head = head
        self.tokenizer = tokenizer
        self.context = context
        self.report = report
        # Each class that was given by its name, with the number that stands for it here.
        self.names: dict[str, int] = {}
        # How the first record gave its labels: as "numbers", "names" or so many "values".
        self.style: str | None = None
        self.cut = 0
        # Whether the labels came from `Cells`, so that names may be meant as numbers.
        self.from_cells = False
        splitter = tokenizer and tokenizer.library.backend_tokenizer.pre_tokenizer
        self._marks_spaces = "ByteLevel" in str(splitter)

    def __call__(self, record: Record) -> Example:
        auto_class = self.head.auto_class
        label = record.get(self.fields.label or "")
        if self.fields.label and label is None:
            raise BrokenRecord(f"the field {self.fields.label} is missing")
        if self.fields.inputs == [TOKENISED]:
            tokens, types, places = self._tokenised(record)
            items = len(field(record, TOKENISED, list))
        else:
            tokens, types, places = self._encoded(record)
            by_word = auto_class == auto_classes.TOKENS
            items = len(field(record, self.fields.inputs[0], list if by_word else str))
        if not len(tokens) or (auto_class == auto_classes.TOKENS and not items):
            raise BrokenRecord("it has no tokens")
        if auto_class == auto_classes.SEQUENCES:
            labels = self._of_a_sequence(
                self._of_a_cell(record) if isinstance(record, Cells) else label
            )
        elif auto_class == auto_classes.SEQ2SEQ:
            labels = self._target_tokens(record)
        elif not self.fields.label:
            labels = tokens[:0]
        else:
            labels = self._of_each_token(record, items, places)
        self.cut += (
            max(len(tokens), len(labels) * (auto_class == auto_classes.SEQ2SEQ)) > self.context
        )
        if auto_class != auto_classes.SEQUENCES:
            labels = labels[: self.context]
        for name in sorted(record.keys() - self.fields.used()):
            self.report.ignore(f"the field {name}")
        return Example(tokens[: self.context], types[: self.context], labels)

    def _tokenised(self, record: Record) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tokens that are no padding, their types, and where each stands in the record."""
        tokens = self._tokens(record, TOKENISED)
        mask, types = (
            np.full(len(tokens), usual) if record.get(name) is None else _numbers(record, name)
            for name, usual in zip(_WITH_TOKENS, (1, 0), strict=True)
        )
        if not len(tokens) == len(mask) == len(types) or (tokens == IGNORE).any():
            raise BrokenRecord(f"{TOKENISED} and its masks must be equally many, and none -100")
        places = np.flatnonzero(mask)
        return tokens[places], types[places], places

    def _encoded(self, record: Record) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tokens of the text, their types, and at each word's first token its place."""
        by_word = self.head.auto_class == auto_classes.TOKENS
        texts = [field(record, name, list if by_word else str) for name in self.fields.inputs]
        for text in texts[0] if by_word else texts:
            self._require_text(text)
        if by_word and self._marks_spaces:  # In running text, each word but the first has one.
            texts = [[*texts[0][:1], *(f" {word}" for word in texts[0][1:])]]
        encoding = self._encode(*texts, is_split_into_words=by_word)
        words = np.array([-1 if word is None else word for word in encoding.word_ids], np.int64)
        words[1:][words[1:] == words[:-1]] = -1
        return np.array(encoding.ids, np.int64), np.array(encoding.type_ids, np.int64), words

    def _encode(self, *texts: Any, **options: Any) -> Any:
        library = self.tokenizer.library
        (encoding,) = library(*texts, truncation=True, max_length=self.context, **options).encodings
        self.cut += bool(encoding.overflowing)
        return encoding

    def _require_text(self, text: Any) -> None:
        if not isinstance(text, str):
            raise BrokenRecord(f"the field {self.fields.inputs[0]} is not a list of words")
        segments(text, True)
        self.tokenizer.require_embeddings(text)

    def _tokens(self, record: Record, name: str) -> np.ndarray:
        tokens = _numbers(record, name)
        size = self.head.vocab_size or _MOST_CLASSES
        if len(odd := tokens[((tokens < 0) & (tokens != IGNORE)) | (tokens >= size)]):
            raise BrokenRecord(f"token {odd[0]} is beyond the model's {size}")
        return tokens

    def _target_tokens(self, record: Record) -> np.ndarray:
        name = self.fields.label or ""
        if self.fields.inputs != [TOKENISED]:
            self._require_text(text := field(record, name, str))
            return np.array(self._encode(text_target=text).ids, np.int64)
        labels = self._tokens(record, name)
        if not len(counted := np.flatnonzero(labels != IGNORE)):
            raise BrokenRecord(f"the field {name} has nothing to learn")
        return labels[: counted[-1] + 1]

    def _of_a_cell(self, record: Cells) -> Any:
        """The label in a cell: a list of numbers, a score if the task takes one, or else a name."""
        name = self.fields.label or ""
        self.from_cells = True
        text = record[name]
        if text.lstrip().startswith("[") and isinstance(values := typed(record, name), list):
            return values
        if not self.head.takes_scores:
            return text
        if not NUMBER.fullmatch(text):
            raise BrokenRecord(
                f"the field {name} has {text!r:.40}, and the task needs a number such as 1234.5"
            )
        return float(text)

    def _of_a_sequence(self, label: Any) -> np.ndarray:
        values = label if isinstance(label, list) else [label]
        is_score = self.style == "1 value(s)" or (self.head.takes_scores and type(label) is not str)
        if not isinstance(label, list | float) and not is_score:
            return self._classes(values, may_ignore=False)
        if not values or set(map(type, values)) - {int, float, bool} or not _finite(values):
            raise BrokenRecord(f"the field {self.fields.label} must be a class, or finite numbers")
        self._require_style(f"{len(values)} value(s)")
        return np.array(values, np.float32)

    def _of_each_token(self, record: Record, items: int, places: np.ndarray) -> np.ndarray:
        name = self.fields.label or ""
        if len(given := field(record, name, list)) != items:
            raise BrokenRecord(f"{self.fields.inputs[0]} and {name} must be equally many")
        is_masked = self.head.auto_class == auto_classes.MASKED
        labels = self._tokens(record, name) if is_masked else self._classes(given, may_ignore=True)
        return np.append(labels, IGNORE)[places]  # The place -1 has no label.

    def _classes(self, values: list[Any], may_ignore: bool) -> np.ndarray:
        if all(isinstance(value, str) for value in values):
            if any(not value.strip() and value not in self.head.labels for value in values):
                raise BrokenRecord(f"the field {self.fields.label} is empty")
            self._require_style("names")
            return np.array([self.names.setdefault(v, len(self.names)) for v in values], np.int64)
        for value in values:
            is_class = isinstance(value, int) and 0 <= value < _MOST_CLASSES
            if not is_class and not (may_ignore and value == IGNORE):
                raise BrokenRecord(
                    f"the field {self.fields.label} has {value!r:.40}, which is no class"
                )
        self._require_style("numbers")
        return np.array(values, np.int64)

    def _require_style(self, style: str) -> None:
        self.style = self.style or style
        if {style, self.style} == SCORES and self.head.auto_class == auto_classes.SEQUENCES:
            self.style = "1 value(s)"
        elif style != self.style:
            raise BrokenRecord(
                f"the field {self.fields.label} holds {style}, and earlier ones held {self.style}"
            )


def _finite(values: list[Any]) -> bool:
    return all(abs(value) <= float(np.finfo(np.float32).max) for value in values)


def _numbers(record: Record, name: str) -> np.ndarray:
    values = field(record, name, list)
    if len(values) > LIMIT:
        raise BrokenRecord(TOO_LONG)
    if set(map(type, values)) - {int, bool} or max(map(abs, values), default=0) >= 1 << 31:
        raise BrokenRecord(f"the field {name} must hold whole numbers")
    return np.array(values, np.int64)
