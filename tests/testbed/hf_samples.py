"""One batch for each kind of Hugging Face model, as the library's examples lay it out."""

import torch
import transformers

SIZE = 4
IMAGE = 63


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
        "answers": {key: text[key] for key in ("input_ids", "attention_mask")}
        | {"start_positions": torch.arange(SIZE), "end_positions": torch.full((SIZE,), 3)},
        "two_kinds": text | {"next_sentence_label": torch.arange(SIZE) % 2},
        "transcripts": {"input_features": torch.randn(SIZE, 8, 16), "labels": text["labels"]},
        "speech": {"input_values": torch.randn(SIZE, 400), "labels": text["labels"]},
    }
    if kind == "one_image":
        text["input_ids"][0, :4] = IMAGE
        text["labels"][0, :4] = -100
        text["token_type_ids"] = (text["input_ids"] == IMAGE).long()
        text["pixel_values"] = torch.randn(1, 3, 8, 8)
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


class OneImage:
    """Only its first sample has an image, and a batch without that has no `pixel_values`."""

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return index

    def collate(self, rows):
        columns = batch("one_image")
        pixels = columns.pop("pixel_values").expand(rows.count(0), -1, -1, -1)
        images = {"pixel_values": pixels} if len(pixels) else {}
        return {key: column[rows] for key, column in columns.items()} | images


class Wrapper(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.inner = load(folder)

    def forward(self, **inputs):
        return self.inner(**inputs)
