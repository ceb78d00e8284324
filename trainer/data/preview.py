"""Shows a sample as the model will get it, so that a user can see what is learnt."""

import itertools
import json
import re

import numpy as np
from torch import Tensor

from trainer.data import IGNORE, Data
from trainer.data.batching.collate import PROBE_BATCH_SIZE
from trainer.data.text import tokenizers

_MAX_CHARACTERS = 1000


def first_sample(data: Data) -> str | None:
    """Describes the first training sample, with the targets in `[[ ]]`.

    It gives the text, or for an image the shape. For other data it returns None.
    """
    inputs, targets = data.train.batch(np.zeros(PROBE_BATCH_SIZE, dtype=np.int64), 0, 0)
    if data.info.processor is not None:
        if "input_ids" not in inputs:  # A transcript is learnt whole.
            tokens = targets[0][targets[0] != IGNORE].tolist()
            text = tokenizers.restore(data.info.tokenizer or {}).decode(tokens)
            return json.dumps(f"[[{text}]]", ensure_ascii=False)
        inputs = inputs["input_ids"]
    if not isinstance(inputs, Tensor) or not isinstance(targets, Tensor):
        return None
    if data.info.classes and targets.ndim == 1:
        number = targets[0].item()
        is_named = data.info.labels and number in range(len(data.info.labels))
        name = data.info.labels[int(number)] if data.info.labels and is_named else number
        return f"{' x '.join(map(str, inputs.shape[1:]))} values of [[class {name}]]"
    if not data.info.vocab_size or inputs.ndim != 2 or inputs.shape != targets.shape:
        return None
    state = data.info.tokenizer
    decode = tokenizers.restore(state).decode if state else lambda ids: str(ids)[1:-1]
    learnt = [False, *(targets[0] != IGNORE).tolist()]
    tokens = [*inputs[0].tolist(), int(targets[0, -1])]
    # What follows the last target is padding, or teaches nothing.
    length = max(
        (place + 1 for place, learn in enumerate(learnt) if learn), default=len(tokens) - 1
    )
    text = ""
    for learn, places in itertools.groupby(range(length), learnt.__getitem__):
        part = decode([tokens[place] for place in places])
        text += f"[[{part}]]" if learn else part
    text = re.sub(r"(<[^<>]+>)\1{3,}", lambda run: f"{run[1]}*{run[0].count(run[1])}", text)
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[: _MAX_CHARACTERS // 2]} ... {text[-_MAX_CHARACTERS // 2 :]}"
    return json.dumps(text, ensure_ascii=False)  # Line ends and control characters are shown.
