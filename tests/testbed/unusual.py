"""Models, losses and optimizers that plain PyTorch trains, and that a trainer can get wrong."""

import copy
import random
import threading
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import trainer


class Samples(TensorDataset):
    def __init__(self, *shape):
        generator = torch.Generator().manual_seed(1)
        inputs = torch.randn(8, 8, generator=generator)
        super().__init__(inputs, torch.randint(4, (8, *shape), generator=generator))


def data(shape=()):
    """One batch."""
    return Samples(*shape), Samples(*shape)


class InPairs(Samples):
    def collate(self, samples):
        assert len(samples) % 2 == 0, "as Mixup does"
        return torch.utils.data.default_collate(samples)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(3)
        self.blocks = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
        self.head = nn.Linear(8, 4)

    def body(self, x):
        for block in self.blocks:
            x = torch.tanh(block(x))
        return x

    def forward(self, x):
        return self.head(self.body(x))


class Growing(Net):
    """One buffer is rebuilt at another size, and another grows in each step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(2))
        self.register_buffer("history", torch.zeros(1))

    def forward(self, x):
        if len(self.table) < x.shape[1]:
            self.table = torch.arange(x.shape[1], device=x.device).float().sin()
        if self.training:
            self.history = torch.cat([self.history, x.mean()[None]])
        return super().forward(x + self.table + self.history.sum())


class Momentum(Net):
    """Keeps a slow copy of its head, as MoCo does."""

    def __init__(self):
        super().__init__()
        self.slow = copy.deepcopy(self.head).requires_grad_(False)

    def forward(self, x):
        hidden = self.body(x)
        if self.training:
            self.slow.weight.data.lerp_(self.head.weight.data, 0.5)
        return self.head(hidden) + self.slow(hidden.detach())


class Clamping(Net):
    def forward(self, x):
        with torch.no_grad():
            self.head.bias.clamp_(-0.1, 0.1)
        return super().forward(x)


class CallingForward(Net):
    def body(self, x):
        return self.blocks[1].forward(self.blocks[0](x))


class Skipping(Net):
    """Drops a block by a draw of its own, which differs from rank to rank."""

    def body(self, x):
        for block in self.blocks:
            x = block(x) if x.is_meta or random.random() < 0.5 else x
        return x


class Spectral(Net):
    """Its forward pass reads buffers that it also updates."""

    def __init__(self):
        super().__init__()
        for block in self.blocks:
            nn.utils.parametrizations.spectral_norm(block)


class Merging(Net):
    """Folds an adapter into its weight to evaluate, as loralib's layers do."""

    merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.head.weight.data += -0.1 * torch.eye(4, 8) if mode else 0.1 * torch.eye(4, 8)
            self.merged = not mode
        return super().train(mode)


class Forces(Net):
    """Differentiates its own output, so each block is recomputed twice."""

    def __init__(self):
        super().__init__()
        self.blocks[0].register_buffer("centres", torch.ones(3))

    def forward(self, x):
        with torch.enable_grad():
            energy = super().forward(x := x.detach().requires_grad_()).sum()
            return torch.autograd.grad(energy, x, create_graph=True)[0][:, :4] + 0 * energy


class Square(Net):
    """Gives 4 places with 4 classes each."""

    def forward(self, x):
        return super().forward(x)[:, :, None] * x[:, None, :4]


class Planes(Net):
    """Gives `[batch, 4 classes, 2, 4]`."""

    def forward(self, x):
        return super().forward(x)[:, :, None, None] * x.view(-1, 1, 2, 4)


class Averaging(Net):
    """Computes its own loss, as a mean."""

    def forward(self, x):
        return super().forward(x).square().mean()


def as_given(outputs, targets):
    return outputs


def contrastive(outputs, targets):
    scores = outputs[:, :2] @ outputs[:, 2:].T
    return F.cross_entropy(scores, torch.arange(len(scores)), reduction="sum")


class Hoarding(torch.optim.SGD):
    """Keeps its state where `state_dict` does not see it."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.sums = {}

    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = self.sums[parameter] = self.sums.get(parameter, 0) + parameter.grad
        return super().step()


class FailingEvaluation:
    """Cross-entropy, whose `correct` has a bug until the file `mended` exists."""

    def __init__(self, mended):
        self.mended = mended

    def count(self, targets):
        return len(targets)

    def loss(self, outputs, targets):
        return F.cross_entropy(outputs, targets, reduction="sum")

    def correct(self, outputs, targets):
        with open(self.mended, encoding="utf-8") as file:  # noqa: PTH123
            return int(file.read())


class Quoting(Net):
    def __init__(self, clientSecret, db_pass):
        super().__init__()
        self.login = f"{clientSecret} and {db_pass}"

    def forward(self, x):
        if x.requires_grad or (self.training and not x.is_meta):
            raise ValueError(f"cannot log in with {self.login}")
        return super().forward(x)


class Sleeping(Net):
    """Hangs in its fourth pass of training, or of evaluation."""

    def __init__(self, in_training):
        super().__init__()
        self.in_training = in_training
        self.passes = 0

    def forward(self, x):
        self.passes += self.training == self.in_training == torch.is_grad_enabled()
        if self.passes == 4:
            time.sleep(600)
        return super().forward(x)


class Tied(nn.Module):
    """Its first and last layers share a weight."""

    split_plan = trainer.SplitPlan(before=["stem"], blocks="blocks", after=["head"])

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(8, 8)
        self.blocks = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        self.head = nn.Linear(8, 8)
        self.head.weight = self.stem.weight

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def one_sample():
    return torch.utils.data.TensorDataset(torch.linspace(-1, 2, 8)[None], torch.tensor([3]))


class Centring(Net):
    """A batch norm of its own making."""

    def forward(self, x):
        return super().forward(5 * (x - x.mean(0)) if self.training else x)


class Detector(Net):
    """Returns its mean loss in training mode, and predictions otherwise."""

    def forward(self, x, targets):
        logits = super().forward(x)
        return {"classes": F.cross_entropy(logits, targets)} if self.training else logits.argmax(1)


class Noisy(Detector):
    def forward(self, x, targets):
        return super().forward(x + 0.2 * torch.randn_like(x), targets)


class Huge(Detector):
    """Has 600M more parameters, which are never given memory."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ParameterList(torch.empty(1000, 1000, device="meta") for _ in range(600))

    def initial_values(self, name, block, generator):
        block.normal_(generator=generator)


class Locked(Detector):
    """Cannot be copied."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Detecting:
    def forward(self, model, inputs, targets):
        return model(inputs, targets)

    def loss(self, outputs, targets):
        return outputs

    def count(self, targets):
        return len(targets)


class Distilling(Detecting):
    """Notes the sizes of the batches for which its teacher has computed real numbers."""

    def __init__(self):
        self.teacher = nn.Sequential(nn.Embedding(4, 8), Net()).requires_grad_(False)
        self.real_batches = []

    def forward(self, model, inputs, targets):
        wanted = self.teacher(targets)
        self.real_batches += [len(wanted)] * (not wanted.is_meta)
        return (model(inputs) - wanted).square().sum(1)


class Quantised(Net):
    """Stores a scale under the name of a weight, as bitsandbytes' 4-bit layers do."""

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[f"{prefix}head.weight.absmax"] = torch.ones(1)


def renamed():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = Net()
    model.head = checkpoint_wrapper(model.head)
    return model


def lit():
    import lightning

    return type("Lit", (Net, lightning.LightningModule), {})()
