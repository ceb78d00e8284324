"""Byte and character tokenizers. `state()` is what a checkpoint keeps to rebuild one."""

import numpy as np

from trainer.errors import InputError


class ByteTokenizer:
    vocab_size = 256

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="surrogateescape"), dtype=np.uint8)

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def state(self) -> dict[str, str]:
        return {"name": "byte"}


class CharTokenizer:
    def __init__(self, characters: str) -> None:
        self.characters = characters
        self.vocab_size = len(characters)

    def encode(self, text: str) -> np.ndarray:
        if unknown := set(text) - set(self.characters):
            raise InputError(f"the training text never had the character {min(unknown)!r}")
        # With each token as a code point, the codecs do the work at C speed.
        numbered = text.translate({ord(c): token for token, c in enumerate(self.characters)})
        if self.vocab_size <= 256:
            return np.frombuffer(numbered.encode("latin-1"), dtype=np.uint8)
        return np.frombuffer(numbered.encode("utf-32-le", "surrogatepass"), dtype="<u4")

    def decode(self, tokens: list[int]) -> str:
        return "".join(self.characters[token] for token in tokens)

    def state(self) -> dict[str, str]:
        return {"name": "char", "characters": self.characters}


Tokenizer = ByteTokenizer | CharTokenizer


def fit(name: str, text: str) -> Tokenizer:
    return ByteTokenizer() if name == "byte" else CharTokenizer("".join(sorted(set(text))))


def restore(state: dict[str, str]) -> Tokenizer:
    return ByteTokenizer() if state["name"] == "byte" else CharTokenizer(state["characters"])
