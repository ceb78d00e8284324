"""Text files, joined into one stream of tokens and cut into windows."""

import hashlib
import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainer.config import TextConfig
from trainer.data import Data, DataInfo, tokenizers
from trainer.errors import InputError
from trainer.tasks.cross_entropy import IGNORE
from trainer.textfile import read_text

MAX_BYTES = 1 << 30


class TokenWindows:
    """Adjacent windows, so that each token but the first is a target once."""

    def __init__(self, tokens: np.ndarray, context: int, pad_last: bool) -> None:
        self.tokens, self.context = tokens, context
        whole, rest = divmod(len(tokens) - 1, context)
        self.size = whole + (pad_last and rest > 0)

    def __len__(self) -> int:
        return self.size

    def batch(self, indices: np.ndarray, seed: int, position: int) -> tuple[Tensor, Tensor]:
        places = indices[:, None] * self.context + np.arange(self.context + 1)
        windows = self.tokens.take(places, mode="clip").astype(np.int64)
        targets = np.where(places[:, 1:] < len(self.tokens), windows[:, 1:], IGNORE)
        return torch.from_numpy(windows[:, :-1].copy()), torch.from_numpy(targets)


def load(config: TextConfig, context: int) -> Data:
    advice = "save it as UTF-8, or set data.encoding"
    texts = [read_text(file, config.encoding, advice) for file in _files(config)]
    # A final newline keeps files apart, and makes a file saved without one read the same.
    text = "".join(t if t.endswith("\n") else t + "\n" for t in texts if t and not t.isspace())
    if not text:
        raise InputError(f"data.path={config.path} is empty")
    tokenizer = tokenizers.fit(config.tokenizer, text)
    tokens = tokenizer.encode(text)
    cut = int(len(tokens) * (1 - config.val_fraction))
    if cut <= context:
        raise InputError(
            f"data.path={config.path} is too short: it has {cut} training tokens, and one sample "
            f"needs {context + 1}; add text, or lower model.context"
        )
    train = TokenWindows(tokens[:cut], context, pad_last=False)
    val = TokenWindows(tokens[cut:], context, pad_last=True) if len(tokens) - cut > 1 else None
    digest = hashlib.sha256(repr(tokenizer.state()).encode())
    digest.update(tokens.data)
    info = DataInfo(
        digest.hexdigest(), tokenizer.vocab_size, shape=[context], tokenizer=tokenizer.state()
    )
    return Data(train, val, info, targets_per_sample=context)


def _files(config: TextConfig) -> list[Path]:
    path = Path(config.path).expanduser()
    if path.is_file():
        files = [path]
    elif path.is_dir():
        files = _matching(path, config.pattern)
    else:
        reason = "is not a file or a folder" if path.exists() else "does not exist"
        raise InputError(f"data.path={config.path} {reason}")
    if sum(file.stat().st_size for file in files) > MAX_BYTES:
        raise InputError(
            f"data.path={config.path} holds more than 1 GiB, the limit for data=text, "
            "which each rank keeps in memory"
        )
    return files


def _matching(folder: Path, pattern: str) -> list[Path]:
    any_case = re.sub(
        r"\[[^]]*]|([a-zA-Z])", lambda m: f"[{m[1]}{m[1].swapcase()}]" if m[1] else m[0], pattern
    )
    try:
        found = sorted(folder.glob(any_case))
    except (ValueError, NotImplementedError):
        raise InputError(f"data.pattern={pattern} is not a relative file pattern") from None
    # Hidden files are the system's: macOS puts ._name.txt beside name.txt.
    files = [
        file
        for file in found
        if file.is_file() and not any(p.startswith(".") for p in file.relative_to(folder).parts)
    ]
    if not files:
        raise InputError(f"data.path={folder} has no file that matches data.pattern={pattern}")
    return files
