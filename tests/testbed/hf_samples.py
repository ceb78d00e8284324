"""One batch for each kind of Hugging Face model, as the library's examples lay it out."""

import torch
import transformers

SIZE = 4


def _tokens(left_padded=False):
    tokens = torch.randint(3, 60, (SIZE, 10))
    mask = (torch.arange(10) < torch.tensor([10, 4, 7, 9])[:, None]).long()
    mask = mask.flip(1) if left_padded else mask
    labels = tokens.masked_fill(mask == 0, -100)
    if left_padded:  # No token predicts the first.
        labels[mask.cumsum(1) == 1] = -100
    return {"input_ids": tokens * mask, "attention_mask": mask, "labels": labels}


def batch(kind):
    torch.manual_seed(0)
    text = _tokens(kind == "left_padded")
    others = {
        "scores": text | {"labels": torch.randn(SIZE, 1)},
        "translations": text | {"labels": text["labels"].flip(0)[:, :8].contiguous()},
        "transcripts": {"input_features": torch.randn(SIZE, 8, 16), "labels": text["labels"]},
        "speech": {"input_values": torch.randn(SIZE, 400), "labels": text["labels"]},
    }
    return others.get(kind, text)


def data(kind, shifted=False):
    columns = batch(kind)
    if shifted:
        columns["labels"] = torch.nn.functional.pad(columns["labels"][:, 1:], (0, 1), value=-100)
    return [{key: column[row] for key, column in columns.items()} for row in range(SIZE)]


def pairs():
    """Tokens and the targets one token on, with no mask."""
    return [(one["input_ids"], one["labels"]) for one in data("text", shifted=True)]


def load(folder):
    settings = transformers.AutoConfig.from_pretrained(folder)
    return getattr(transformers, settings.architectures[0]).from_pretrained(folder)
