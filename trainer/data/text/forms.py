"""The forms that records come in, and which document each record becomes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from trainer.config.schema.data import RecordsConfig
from trainer.data import IGNORE, auto_classes
from trainer.data.broken import BrokenRecord, SkipReport
from trainer.data.text.chats import ChatWriter
from trainer.data.text.documents import Document
from trainer.data.text.fields import LIMIT, TOO_LONG, Record, field, is_empty, segments, typed
from trainer.data.text.messages import CHAT_FIELDS, chat_of
from trainer.data.text.tokenizers import Tokenizer

# TRL's and others' ways to say which tokens are learnt.
_TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_CHATS = ("conversations", "conversation")
CLASSIFIER = f"to train one, set model=hf model.auto_class={auto_classes.SEQUENCES}"
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_WEIGHTS = ("weight", "loss_weight", "sample_weight")
_MEANINGFUL = (*_MEDIA, *_WEIGHTS, "system", "tools", "functions", "label", "seq_lengths")


class Form(NamedTuple):
    """A value of `data.records`, and the fields that each record must have."""

    kind: str
    fields: list[str]

    @property
    def is_alpaca(self) -> bool:
        """Whether it is Alpaca's form, with an `instruction` and an optional `input`."""
        return len(self.fields) > 1 and self.fields[0] == "instruction"

    def fits(self, record: Record) -> bool:
        """Whether `record` has all the fields of this form."""
        values = [record.get(name) for name in self.fields]
        # These names are also in use for other things, such as text or an id.
        ambiguous = len(values) > 1 or self.fields[0] in _CHATS
        if self.kind == "chat" and not self.is_alpaca and ambiguous:
            # A prompt and a response in cells are text, even if they look like lists.
            values = values if len(values) > 1 else [typed(record, self.fields[0])]
            return all(isinstance(value, list) for value in values)
        return all(value is not None for value in values)

    def used(self) -> set[str]:
        """The names of its required fields, and of those that it reads where a record has them."""
        optional = {"chat": CHAT_FIELDS, "tokens": ("attention_mask", "labels", *_TOKEN_MASKS)}
        alpaca = ("input", "history") if self.is_alpaca and self.kind != "text" else ()
        return {*self.fields, *optional.get(self.kind, ()), *alpaca}


def candidates(config: RecordsConfig) -> list[Form]:
    """The forms that the config leaves open, the likeliest first."""
    responses = [config.response] if config.response else ["response", "completion"]
    pairs = [[config.prompt, response] for response in responses]
    named = {
        "text": config.text != "text",
        "pairs": config.prompt != "prompt" or config.response,
        "chat": config.messages != "messages",
    }
    kinds = [config.records] if config.records != "auto" else [k for k in named if named[k]]

    other_chats = [] if named["chat"] else list(_CHATS)
    alpaca = [] if named["pairs"] else ["chat", "pairs"]
    forms = [
        Form("tokens", ["input_ids", "attention_mask", "labels"]),
        Form("tokens", ["input_ids", "labels"]),
        *(Form("tokens", ["input_ids", mask]) for mask in _TOKEN_MASKS),
        Form("chat", [config.messages]),
        *(Form("chat", [name]) for name in other_chats),
        *(Form("chat", pair) for pair in pairs if pair[0] != "instruction"),
        *(Form("pairs", pair) for pair in pairs),
        Form("text", [config.text]),
        *(Form(kind, ["instruction", "output"]) for kind in alpaca),
        Form("tokens", ["input_ids", "attention_mask"]),
        Form("tokens", ["input_ids"]),
    ]

    def wanted(form: Form) -> bool:
        pair_of_chats = form.kind == "chat" and form.fields in pairs
        return not kinds or form.kind in kinds or (pair_of_chats and "pairs" in kinds)

    return list(filter(wanted, forms))


class DocumentBuilder:
    """Makes documents of one file's records. Each field is used, refused or reported as ignored."""

    def __init__(self, form: Form, tokenizer: Tokenizer, skip_report: SkipReport) -> None:
        self.form = form
        self.tokenizer = tokenizer
        self.skip_report = skip_report
        self._chats = ChatWriter(tokenizer, skip_report)
        self._used = form.used()
        self._make = getattr(self, f"_{form.kind}")

    def __call__(self, record: Record) -> Document:
        for name in sorted(record.keys() - self._used):
            if problem := _why_not_ignorable(self.form.kind, name, record):
                raise BrokenRecord(f"the field {name} {problem}")
            self.skip_report.ignore(f"the field {name}")
        document = self._make(record)
        for content, _ in document:
            if isinstance(content, str):
                self.tokenizer.require_embeddings(content)
        return document

    def _text(self, record: Record) -> Document:
        text = field(record, self.form.fields[0], str)
        return [] if text.isspace() else segments(text, True)

    def _pairs(self, record: Record) -> Document:
        prompt, response = prompt_and_response(self.form, record)
        if not is_empty(typed(record, "history")):
            raise BrokenRecord("the field history needs a chat; set data.records=chat")
        if self.form.is_alpaca:
            prompt += "\n"
        return [*segments(prompt, False), *segments(response, True)]

    def _chat(self, record: Record) -> Document:
        if self.form.is_alpaca:
            earlier = [] if is_empty(record.get("history")) else field(record, "history", list)
            turns = list(_exchanges([*earlier, prompt_and_response(self.form, record)]))
            return self._chats.document(chat_of(record, [], turns))
        # The form is one list of messages, or a prompt and a completion that are both lists.
        lists = [field(record, name, list) for name in self.form.fields]
        prompt = lists[0] if len(lists) > 1 else []
        return self._chats.document(chat_of(record, prompt, lists[-1]))

    def _tokens(self, record: Record) -> Document:
        if isinstance(record.get("labels"), int | float):
            raise BrokenRecord(
                f"the field labels is one number, as for a classifier ({CLASSIFIER})"
            )
        optional = sorted(name for name in self._used if record.get(name) is not None)
        names = list(dict.fromkeys([*self.form.fields, *optional]))
        lists = [field(record, name, list) for name in names]
        if len(lists[0]) > LIMIT:
            raise BrokenRecord(TOO_LONG)
        for name, values in zip(names, lists, strict=True):
            allowed = {int, bool} if name in _TOKEN_MASKS else {int}
            if len(values) != len(lists[0]) or set(map(type, values)) - allowed:
                raise BrokenRecord(f"{' and '.join(names)} must be equally many whole numbers")
        columns = dict(zip(names, map(np.array, lists), strict=True))
        attended = columns.get("attention_mask", np.ones(len(lists[0]))) != 0
        tokens = columns["input_ids"][attended]
        labels = columns.get("labels", columns["input_ids"])[attended]
        if not len(tokens):
            return []
        for token in (tokens.min(), tokens.max()):
            if not 0 <= token < self.tokenizer.vocab_size:
                vocab_size = self.tokenizer.vocab_size
                raise BrokenRecord(f"token {token} is beyond data.tokenizer's {vocab_size}")
        learn = labels != IGNORE
        if (learn & (labels != tokens)).any():
            raise BrokenRecord("each label must be -100 or its own token; Pitstop shifts them")
        for name in columns.keys() & _TOKEN_MASKS:
            learn &= columns[name][attended] != 0
        cuts = np.flatnonzero(np.diff(learn)) + 1
        parts = np.split(tokens.astype(self.tokenizer.dtype), cuts)
        return list(zip(parts, learn[[0, *cuts]].tolist(), strict=True))


def prompt_and_response(form: Form, record: Record) -> tuple[str, str]:
    """The two texts of a pair, or of a record in Alpaca's form."""
    prompt, response = (field(record, name, str) for name in form.fields)
    if not response:
        raise BrokenRecord(f"the field {form.fields[1]} is empty")
    if form.is_alpaca and not is_empty(record.get("input")):
        prompt += "\n" + field(record, "input", str)
    return prompt, response


def _exchanges(pairs: list[Any]) -> Iterator[Record]:
    for pair in pairs:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BrokenRecord("the field history must hold pairs of a question and its answer")
        question, answer = pair
        yield {"role": "user", "content": question}
        yield {"role": "assistant", "content": answer}


def _why_not_ignorable(kind: str, name: str, record: Record) -> str | None:
    """Why a field that the form does not use cannot be ignored, or None if it can."""
    # A record of tokens already contains these fields of the chat that it was made from.
    already_tokenised = kind == "tokens" and name in ("system", "tools", "functions")
    if kind == "text" or already_tokenised:
        return None
    if is_empty(value := typed(record, name) if name in _MEANINGFUL else None):
        return None
    if name in _MEDIA:
        return "belongs to a model that sees or hears, and only text is read"
    if name in ("system", "tools"):
        return "needs a chat; give the record as messages"
    if name == "functions":
        return "is OpenAI's older form; give them as tools"
    if name == "label" and value is False:
        return "marks a bad answer, as for KTO; leave such records out"
    if name in _WEIGHTS and value != 1:
        return "weighs a record, which is not supported; use a mixture"
    if name == "seq_lengths" and isinstance(value, list) and len(value) > 1:
        return "keeps packed records apart, which is not supported; give them one by one"
    return None
