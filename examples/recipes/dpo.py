"""Direct preference optimisation of a Hugging Face model, on records in the forms of TRL."""

import contextlib
import json
from os.path import commonprefix
from pathlib import Path

import torch
import torch.nn.functional as F
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer import InputError

SIDES = ("chosen", "rejected")


class Preferences:
    """Pairs of texts or chats. The targets begin where the two differ.

    What they share cancels in the loss, so a prompt need not be marked as one.
    """

    def __init__(self, records, tokenizer, max_length):
        self.records = records
        self.tokenizer = tokenizer
        self.max_length = max_length

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        pair = [self.encode(self.records[index], side)[: self.max_length] for side in SIDES]
        shared = max(1, len(commonprefix(pair)))  # noqa: RUF071
        return {
            side: (tokens, [-100] * (shared - 1) + tokens[shared:] + [-100])
            for side, tokens in zip(SIDES, pair, strict=True)
        }

    def encode(self, record, side):
        tokenizer = self.tokenizer
        prompt, answer = record.get("prompt"), record[side]
        if isinstance(answer, str):
            text = (prompt or "") + answer.removesuffix(tokenizer.eos_token) + tokenizer.eos_token
            is_opened = tokenizer.bos_token and text.startswith(tokenizer.bos_token)
            return tokenizer.encode(text, add_special_tokens=not is_opened)
        # Beside whole chats, a prompt of plain text only repeats their first message.
        messages = prompt + answer if isinstance(prompt, list) else answer
        tools = record.get("tools")
        options = {"tools": (json.loads(tools) if isinstance(tools, str) else tools) or None}
        options |= record.get("chat_template_kwargs") or {}
        return tokenizer.apply_chat_template(messages, return_dict=False, **options)

    def collate(self, samples):
        def padded(side, part, value):
            rows = [torch.tensor(sample[side][part]) for sample in samples]
            return pad_sequence(rows, batch_first=True, padding_value=value)

        inputs = {side: padded(side, 0, 0) for side in SIDES}
        return inputs, {side: padded(side, 1, -100) for side in SIDES}


def parse(line, place, tokenizer):
    """The record in a line, which has to be a preference."""
    try:
        record = json.loads(line)
    except ValueError:
        raise InputError(f"{place} is not JSON") from None
    match record:
        case {"chosen": str(), "rejected": str()} if isinstance(record.get("prompt") or "", str):
            return record
        case {"chosen": [{"role": str()}, *_], "rejected": [{"role": str()}, *_]}:
            if not tokenizer.chat_template:
                raise InputError(f"{place} is a chat, and data.tokenizer has no chat template")
            if isinstance(record.get("prompt"), list) or len(record["chosen"]) > 1:
                return record
    raise InputError(
        f"{place} is no preference; it needs prompt, chosen and rejected, all as texts or all as "
        "lists of messages, or only chosen and rejected if those begin with the prompt"
    )


def preferences(path, tokenizer, max_length):
    """A JSON Lines file, whose last tenth is held out."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    with Path(path).open(encoding="utf-8") as file:
        lines = [(line, f"{path}, line {n}") for n, line in enumerate(file, 1) if line.strip()]
    records = [parse(line, place, tokenizer) for line, place in lines]
    cut = len(records) * 9 // 10
    train, val = (Preferences(one, tokenizer, max_length) for one in (records[:cut], records[cut:]))
    if all(sample["chosen"] == sample["rejected"] for sample in train):
        raise InputError(f"{path} has no pair to train on that differs within {max_length} tokens")
    return train, val


def log_probability(model, tokens, targets):
    outputs = model(tokens)
    logits = getattr(outputs, "logits", outputs).float()
    return -F.cross_entropy(logits.transpose(1, 2), targets, reduction="none").sum(1)


def differ(targets):
    """Marks the pairs that count: those whose answers begin before the cut."""
    return (targets["chosen"] >= 0).any(1) | (targets["rejected"] >= 0).any(1)


@contextlib.contextmanager
def adapters_off(model):
    """peft's `enable_adapters` would also change `requires_grad`, which the engines have read."""
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


class DPO(nn.Module):
    """As a module it is moved to each rank's device, and any reference model with it."""

    def __init__(self, reference, lora_rank, beta):
        super().__init__()
        self.beta = beta
        self.reference = None
        if not lora_rank:
            self.reference = AutoModelForCausalLM.from_pretrained(reference, dtype=torch.float32)
            self.reference.requires_grad_(False).eval()

    def forward(self, model, inputs, targets):
        """The margin by which the model prefers the chosen answer more than the reference does."""

        def log_odds(which):
            chosen, rejected = (log_probability(which, inputs[s], targets[s]) for s in SIDES)
            return chosen - rejected

        with torch.no_grad(), adapters_off(model):
            before = log_odds(self.reference or model)
        return self.beta * (log_odds(model) - before)

    def count(self, targets):
        return int(differ(targets).sum())

    def loss(self, margins, targets):
        return -F.logsigmoid(margins)[differ(targets)].sum()

    def metrics(self, margins, targets):
        return {"margin": margins.sum(), "preferred": (margins > 0).sum()}
