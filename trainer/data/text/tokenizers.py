"""Byte, character and Hugging Face tokenizers. `state()` is what a checkpoint keeps of one."""

import functools
import hashlib
import itertools
import json
import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data import LoadContext, cache, hub
from trainer.data.broken import BrokenRecord
from trainer.utils.errors import InputError

# Texts, each with whether it is to be learnt.
MarkedTexts = list[tuple[str, bool]]
_RENDERED_OPTIONS = ("tools", "documents")
# Options that are refused, because they would let a record change how it is written out.
_FORBIDDEN_OPTIONS = {"chat_template", "continue_final_message", "return_assistant_tokens_mask"}
# Some templates print today's date, and a run has to read the same tokens on any day. This is the
# one that Llama 3's own templates fall back on.
_TODAY = datetime(2024, 7, 26)


class Tokenizer:
    """The base class of the tokenizers, with a plain `role: content` chat template."""

    vocab_size: int
    dtype = "u1"
    # The tokens before and behind a document. Without the latter, it ends in a newline.
    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()
    has_chat_template = True

    @property
    def limit(self) -> int:
        """The number of tokens that a model may be given. Every such token is below it."""
        return self.vocab_size

    def encode(self, text: str) -> np.ndarray:
        """The tokens of `text`, without any that open or close a document."""
        raise NotImplementedError

    def encode_all(self, segments: list[tuple[str, str]]) -> list[np.ndarray]:
        """Encodes the text of each `(before, text)` pair.

        `before` is the last characters of the text that it continues.
        """
        return [self.encode(text) for _, text in segments]

    def decode(self, tokens: list[int]) -> str:
        """The text that `tokens` stand for."""
        raise NotImplementedError

    def encode_joined(self, documents: list[MarkedTexts]) -> list[list[tuple[np.ndarray, bool]]]:
        """Encodes each document's texts as one, and cuts the tokens where the marks change."""
        return [[(self.encode(text), learn) for text, learn in texts] for texts in documents]

    def is_opened(self, text: str) -> bool:
        """Whether `text` begins with the `opening` tokens already."""
        return False

    def is_closed(self, text: str) -> bool:
        """Whether `text` ends with the `closing` tokens already."""
        return False

    def require_embeddings(self, text: str) -> None:
        """Raises `BrokenRecord` if `text` has a token that the model has no embedding for."""

    def chat(self, messages: list[dict[str, Any]], answer_next: bool, options: Any) -> str:
        """Renders the messages as one text, which with `answer_next` ends in an answer's header.

        `options` are the template's other arguments.
        """
        lines = [
            f"{key}: {json.dumps(options[key])}" for key in _RENDERED_OPTIONS if key in options
        ]
        for message in messages:
            calls = json.dumps(message["tool_calls"]) if "tool_calls" in message else ""
            lines.append(f"{message['role']}: {message['content']}{calls}")
        text = "".join(f"{line}\n" for line in lines)
        return f"{text}assistant: " if answer_next else text

    def end_of_turn(self, chat: str, start: int) -> int:
        """Where the turn ends whose content ends at `start`."""
        return chat.find("\n", start) + 1 or len(chat)

    def state(self) -> dict[str, str]:
        """What a checkpoint keeps of the tokenizer, from which `restore` rebuilds it."""
        raise NotImplementedError

    def identity(self) -> str:
        """A cache key that covers all that the tokenizer's output depends on."""
        return repr(self.state())


class ByteTokenizer(Tokenizer):
    """A tokenizer with one token for each byte of UTF-8."""

    vocab_size = 256

    def encode(self, text: str) -> np.ndarray:
        """The UTF-8 bytes of `text`."""
        return np.frombuffer(text.encode(errors="surrogateescape"), dtype=np.uint8)

    def decode(self, tokens: list[int]) -> str:
        """The text of these bytes, with invalid UTF-8 replaced."""
        return bytes(tokens).decode(errors="replace")

    def state(self) -> dict[str, str]:
        """The tokenizer's name, which is all that `restore` needs."""
        return {"name": "byte"}


class CharTokenizer(Tokenizer):
    """A tokenizer with one token for each of the given characters."""

    def __init__(self, characters: str) -> None:
        self.characters = characters
        self.vocab_size = len(characters)
        self.dtype = "u1" if self.vocab_size <= 256 else "<u4"
        self._numbers = {ord(character): token for token, character in enumerate(characters)}

    def encode(self, text: str) -> np.ndarray:
        """The token of each character. An unknown character raises `InputError`."""
        if unknown := [c for c in set(text) if ord(c) not in self._numbers]:
            raise InputError(f"the training text never had the character {min(unknown)!r}")
        # With each token as a code point, the codecs do the work at C speed.
        numbered = text.translate(self._numbers)
        if self.vocab_size <= 256:
            return np.frombuffer(numbered.encode("latin-1"), dtype=np.uint8)
        return np.frombuffer(numbered.encode("utf-32-le", "surrogatepass"), dtype="<u4")

    def decode(self, tokens: list[int]) -> str:
        """The characters that `tokens` stand for."""
        return "".join(self.characters[token] for token in tokens)

    def state(self) -> dict[str, str]:
        """The tokenizer's name and its characters."""
        return {"name": "char", "characters": self.characters}


class HFTokenizer(Tokenizer):
    """A fast Hugging Face tokenizer, from the hub, a folder or a `tokenizer.json`."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision
        # Set explicitly, or each loader process that is forked later would warn about it.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
        with hub.transformers("data.tokenizer", name) as transformers:
            place = hub.folder("data.tokenizer", name, revision, hub.DESCRIPTIONS)
            self._path = place
            if place.is_file():
                self.library = transformers.PreTrainedTokenizerFast(tokenizer_file=str(place))
            else:
                self.library = transformers.AutoTokenizer.from_pretrained(
                    place, trust_remote_code=False
                )
            self._backend = self.library.backend_tokenizer
            self._backend.no_truncation()
            self._backend.no_padding()
            vocabulary = sorted(self._backend.get_vocab().items())
            if len(vocabulary) <= len(self.library.added_tokens_decoder):
                raise ValueError("it has no tokenizer files; name another in data.tokenizer")
        self.vocab_size = max(token for _, token in vocabulary) + 1
        self.dtype = "<u2" if self.vocab_size <= 1 << 16 else "<u4"
        self._digest = hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()
        probe = self._backend.encode("a")
        leading_special = list(itertools.takewhile(bool, probe.special_tokens_mask))
        self.opening = tuple(probe.ids[: len(leading_special)])
        eos = self.library.eos_token_id
        self.closing = () if eos is None else (eos,)
        self.has_chat_template = bool(self.library.chat_template)
        decode = functools.partial(self._backend.decode, skip_special_tokens=False)
        self._opening_text = decode(list(self.opening)).strip()
        self._closing_text = decode(list(self.closing)).strip()
        added = self.library.added_tokens_decoder
        limit = self.limit
        self._without_embedding = [
            token.content for number, token in added.items() if number >= limit
        ]
        special = "|".join(re.escape(token.content) for token in added.values() if token.special)
        self._special = re.compile(f"({special})\n?" if special else "\n")
        self._encode_cached = functools.lru_cache(4096)(lambda text: self.encode(text).tolist())

    @property
    def limit(self) -> int:
        """The vocabulary's size, less added tokens for which its own model has no embedding."""
        settings = cache.try_read_json(self._path / "config.json") or {}
        rows = settings.get("text_config", settings).get("vocab_size") or 0
        return min(rows, self.vocab_size) if rows >= self.library.vocab_size else self.vocab_size

    def encode(self, text: str) -> np.ndarray:
        """The tokens of `text`, with no special tokens added."""
        return np.array(self._backend.encode(text, add_special_tokens=False).ids, self.dtype)

    def encode_all(self, segments: list[tuple[str, str]]) -> list[np.ndarray]:
        """Encodes many texts on all cores.

        Each is encoded behind the characters before it, so SentencePiece adds no space at a cut.
        """
        texts = [before + text for before, text in segments]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        arrays = []
        for (before, text), encoding in zip(segments, encodings, strict=True):
            tokens = encoding.ids
            prefix = self._encode_cached(before)
            separable = tokens[: len(prefix)] == prefix
            arrays.append(
                np.array(tokens, self.dtype)[len(prefix) :] if separable else self.encode(text)
            )
        return arrays

    def decode(self, tokens: list[int]) -> str:
        """The text of `tokens`, special tokens included."""
        return self.library.decode(tokens)

    def encode_joined(self, documents: list[MarkedTexts]) -> list[list[tuple[np.ndarray, bool]]]:
        """Encodes each document's texts as one, and cuts the tokens where the marks change.

        A token that lies across a cut is learnt.
        """
        texts = ["".join(text for text, _ in document) for document in documents]
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        results = []
        for document, encoding in zip(documents, encodings, strict=True):
            marks = np.repeat([learn for _, learn in document], [len(text) for text, _ in document])
            starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            last = np.maximum(stops - 1, 0)
            learn = marks[last] | marks[np.minimum(starts, last)]
            cuts = np.flatnonzero(np.diff(learn)) + 1
            runs = zip(
                np.split(np.array(encoding.ids, self.dtype), cuts),
                np.split(learn, cuts),
                strict=True,
            )
            results.append([(tokens, bool(same.any())) for tokens, same in runs])
        return results

    def is_opened(self, text: str) -> bool:
        """Whether `text` begins with the `opening` tokens already."""
        return bool(self._opening_text) and text.startswith(self._opening_text)

    def is_closed(self, text: str) -> bool:
        """Whether `text`, apart from trailing space, ends with the `closing` token already."""
        return bool(self._closing_text) and text.rstrip().endswith(self._closing_text)

    def require_embeddings(self, text: str) -> None:
        """Raises `BrokenRecord` if `text` has an added token that the model cannot embed."""
        if token := next((token for token in self._without_embedding if token in text), None):
            raise BrokenRecord(
                f"it has the added token {token}, for which {self.name} has no embedding "
                "(resize_token_embeddings gives the model one, and then save it again)"
            )

    def chat(self, messages: list[dict[str, Any]], answer_next: bool, options: Any) -> str:
        """Renders the messages with the tokenizer's own chat template."""
        if not self.has_chat_template:
            raise InputError(
                f"data.tokenizer={self.name} has no chat template; "
                "name an instruction-tuned model's tokenizer, or use prompts and responses"
            )
        if taken := options.keys() & _FORBIDDEN_OPTIONS:
            raise BrokenRecord(f"chat_template_kwargs cannot set {min(taken)}")
        template = _with_fixed_date(self.library.get_chat_template(tools=options.get("tools")))
        return self.library.apply_chat_template(
            messages,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=answer_next,
            **options,
        )

    def end_of_turn(self, chat: str, start: int) -> int:
        """The position behind the first special token from `start` on, else behind the line."""
        found = self._special.search(chat, start)
        return found.end() if found else super().end_of_turn(chat, start)

    def state(self) -> dict[str, str]:
        """Where the tokenizer is to be found, and a digest of its vocabulary."""
        place = Path(self.name).expanduser()
        path = str(place.absolute()) if place.exists() else self.name
        return {"name": "hf", "digest": self._digest, "path": path, "revision": self.revision or ""}

    def identity(self) -> str:
        """A digest of the whole tokenizer, its chat template and its closing token."""
        parts = [self._backend.to_str(), self.library.chat_template, self.closing]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


@functools.lru_cache(4)
def _with_fixed_date(template: str) -> str:
    """Makes a template's `strftime_now` print `_TODAY`.

    It has to be a macro, since the library passes in no functions.
    """
    if "strftime_now" not in template:
        return template
    codes = [*(f"%{letter}" for letter in "aAbBcdeFHIjmMpSTxXyYzZ"), "%-d", "%-m"]
    filters = "".join(f" | replace('{code}', '{_TODAY.strftime(code)}')" for code in codes)
    return f"{{% macro strftime_now(text) %}}{{{{ text{filters} }}}}{{% endmacro %}}\n{template}"


def named(name: str, load_context: LoadContext) -> Tokenizer:
    """The byte tokenizer, or the Hugging Face one of this name.

    The model's own is taken at the model's revision.
    """
    if name == "byte":
        return ByteTokenizer()
    return HFTokenizer(name, load_context.revision if name == load_context.tokenizer else None)


def restore(state: dict[str, str]) -> Tokenizer:
    """Rebuilds a tokenizer from its `state()`, and refuses one whose vocabulary has changed."""
    if state["name"] != "hf":
        return ByteTokenizer() if state["name"] == "byte" else CharTokenizer(state["characters"])
    tokenizer = HFTokenizer(state["path"], state["revision"] or None)
    if vocabulary(tokenizer.state()) != vocabulary(state):
        raise InputError(
            f"the tokenizer {state['path']} is no longer the one that the model learnt"
        )
    return tokenizer


def vocabulary(state: dict[str, str] | None) -> dict[str, str]:
    """The entries of a tokenizer's state that identify its vocabulary, and not its location."""
    return {key: value for key, value in (state or {}).items() if key not in ("path", "revision")}
