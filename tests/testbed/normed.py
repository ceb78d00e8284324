"""A convolutional model with every kind of batch norm, which a pipeline can split."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import trainer
from trainer.data.batching.order import SampleOrder
from trainer.utils.seeds import derive_seed


class Fused(nn.BatchNorm2d):
    """Does more in its `forward`, as timm's do."""

    def forward(self, x):
        return super().forward(x).tanh()


def _block(norm):
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), norm, nn.Tanh())


class Net(nn.Module):
    split_plan = trainer.SplitPlan(before=["stem"], blocks="blocks", after=["head"])

    def __init__(self, synced=True, momentum=None):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Conv2d(1, 4, 1)
        norms = [
            Fused(4, momentum=0.3),
            nn.BatchNorm2d(4, momentum=momentum),
            (nn.SyncBatchNorm if synced else nn.BatchNorm2d)(4),
            nn.BatchNorm2d(4, affine=False),
        ]
        self.blocks = nn.ModuleList(map(_block, norms))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(64, 3))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def data():
    generator = torch.Generator().manual_seed(0)
    images = 3 + torch.randn(40, 1, 4, 4, generator=generator)
    return TensorDataset(images, torch.randint(3, (40,), generator=generator))


RECIPE = (
    *("model._target_=testbed.normed.Net", "data._target_=testbed.normed.data"),
    *("optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0", "schedule.decay=constant"),
    *("train.global_batch=11", "train.steps=4", "train.clip=0"),
)


def plain_loop(norm_batch, loss=None, **options):
    """The losses and the state that `RECIPE` gives in a loop that takes the groups in turn."""
    model = Net(synced=False, **options)
    images, classes = data().tensors
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    losses = []
    order = SampleOrder(len(images), derive_seed(0, "train")).indices(0, 44)
    for batch in torch.from_numpy(order).split(11):
        logits = torch.cat([model(images[group]) for group in batch.split(norm_batch)])
        losses.append((loss or nn.CrossEntropyLoss(reduction="sum"))(logits, classes[batch]) / 11)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    return [one.item() for one in losses], model.state_dict()


def assert_as_plain_pytorch(run, norm_batch, tolerance=2e-5, **options):
    losses, state = plain_loop(norm_batch, **options)
    close = {"atol": tolerance, "rtol": tolerance}
    torch.testing.assert_close(run.column("loss"), losses, **close)
    torch.testing.assert_close(run.state(), {f"model.{k}": v for k, v in state.items()}, **close)


def against_the_next(logits, classes):
    """Depends on the order of the batch."""
    return nn.functional.cross_entropy(logits - logits.roll(1, 0), classes, reduction="sum")


class Optional(Net):
    """Has a batch norm for an input that few samples have."""

    split_plan = None

    def __init__(self):
        super().__init__()
        self.side = nn.BatchNorm2d(1)

    def forward(self, x, extra=None):
        return super().forward(x if extra is None else x + self.side(extra))


class Sometimes(TensorDataset):
    def __init__(self):
        super().__init__(*data()[:11], torch.arange(11))

    def collate(self, samples):
        x, labels, numbers = torch.utils.data.default_collate(samples)
        return {"x": x, "labels": labels} | ({"extra": x} if 0 in numbers else {})
