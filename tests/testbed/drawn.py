"""Models, data, losses and optimizers as users write them, for the differential test to draw."""

import collections

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import TensorDataset

CLASSES = 3
FEATURES = (
    *("shared", "frozen", "scalar", "integer", "complex"),
    *("buffer", "batch_norm", "borrowed", "experts"),
)
# A layer that nothing calls, and a block that only one sample in every two batches goes through.
IDLE = ("unused", "skipped")
# What a sample's target is: numbers, one class, or a class at each of 5 places.
SHAPES = ("numbers", "class", "classes_last", "classes_second")


class Block(nn.Module):
    def __init__(self, width, batch_norm):
        super().__init__()
        self.linear = nn.Linear(width, width, bias=not batch_norm)
        self.norm = nn.BatchNorm1d(width) if batch_norm else nn.LayerNorm(width)

    def forward(self, x):
        return x + torch.tanh(self.norm(self.linear(x)))


class Net(nn.Module):
    def __init__(self, features, shape, width):
        super().__init__()
        torch.manual_seed(width)
        self.features = features
        self.shape = shape
        self.stem = nn.Linear(4, width)
        self.blocks = nn.ModuleList(Block(width, "batch_norm" in features) for _ in range(3))
        self.head = nn.Linear(width, CLASSES * (5 if shape.startswith("classes") else 1))
        if "shared" in features:
            self.blocks[2].linear.weight = self.blocks[0].linear.weight
        if "frozen" in features:
            self.blocks[1].linear.weight.requires_grad_(False)
        if "scalar" in features:
            self.temperature = nn.Parameter(torch.tensor(0.7))
        if "integer" in features:
            self.order = nn.Parameter(torch.randperm(width), requires_grad=False)
        if "complex" in features:
            self.filter = nn.Parameter(torch.randn(3, dtype=torch.cfloat))
        if "buffer" in features:
            self.register_buffer("shift", torch.randn(width))
        if "experts" in features:
            self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        if "unused" in features:
            self.spare = nn.Linear(3, 2)
        if "skipped" in features:
            self.rare = nn.ModuleList([Block(width, batch_norm=False)])

    def forward(self, inputs):
        has = self.features.__contains__
        x = self.stem(
            torch.fft.irfft(torch.fft.rfft(inputs) * self.filter) if has("complex") else inputs
        )
        x = x[:, self.order] if has("integer") else x
        x = x + self.shift if has("buffer") else x
        for block in self.blocks:
            x = block(x)
        x = F.linear(x, self.blocks[1].linear.weight.t()) if has("borrowed") else x
        for number, expert in enumerate(self.experts if has("experts") else ()):
            if (chosen := (inputs[:, :1] > 1) == bool(number)).any():
                x = x + chosen * expert(x)
        if has("skipped") and (chosen := inputs[:, :1] > 1).any():
            x = torch.where(chosen, self.rare[0](x), x)
        y = self.head(x) * (self.temperature if has("scalar") else 1)
        y = y.unflatten(1, (5, CLASSES)) if self.shape.startswith("classes") else y
        return y.transpose(1, 2) if self.shape == "classes_second" else y


def data(shape, size):
    """Its first sample alone goes to the second expert, and through the rare block."""
    generator = torch.Generator().manual_seed(size)
    inputs = torch.randn(size, 4, generator=generator).clamp(max=0.9)
    inputs[0, 0] = 1.5
    if shape == "numbers":
        targets = torch.rand(size, CLASSES, generator=generator)
    else:
        targets = torch.randint(CLASSES, (size, 5), generator=generator)
        targets[::2, 3:] = -100
        targets = targets[:, 0] if shape == "class" else targets
    return TensorDataset(inputs, targets), TensorDataset(inputs.flip(1), targets)


LOSSES = {
    "mse": nn.MSELoss,
    "huber": lambda: nn.HuberLoss(delta=0.3),
    "binary": lambda: nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2.0, 0.5])),
    "soft_classes": nn.CrossEntropyLoss,
    "classes": nn.CrossEntropyLoss,
    "smoothed": lambda: nn.CrossEntropyLoss(label_smoothing=0.2),
    "weighted": lambda: nn.CrossEntropyLoss(torch.tensor([0.1, 0.2, 3.0])),
}
FOR_NUMBERS = ("mse", "huber", "binary", "soft_classes")


def loss(name):
    return LOSSES[name]()


class Shrinker:
    """A callback that shrinks the head, by more at each of its calls."""

    def __init__(self):
        self.calls = 0

    def on_step(self, run):
        self.calls += 1
        head = run.read_weights("head.weight")["head.weight"]
        run.write_weights({"head.weight": head * (1 - 0.01 * self.calls)})

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def used(group):
    return [parameter for parameter in group["params"] if parameter.grad is not None]


class Centred(optim.SGD):
    """A subclass that works on whole rows."""

    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in used(group):
                parameter.grad -= parameter.grad.mean(0) / 2 if parameter.ndim > 1 else 0
        return super().step()


class Remembering(optim.Optimizer):
    """Has nested state, state of no parameter, a list in its groups and a counting attribute."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "rates": ()})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["odd"] = not self.state.get("odd", False)
        for group in self.param_groups:
            group["rates"] += (1 / self.calls,)
            for parameter in used(group):
                state = self.state[parameter]
                past = state.setdefault("past", collections.deque(maxlen=2))
                past.append(parameter.grad.clone())
                inner = state.setdefault("a.b", {0: [torch.zeros_like(parameter), 1.0]})[0]
                inner[0].lerp_(sum(past), 0.5)
                inner[1] *= 0.9
                size = inner[1] * sum(group["rates"]) * (1 + self.state["odd"])
                parameter.sub_(inner[0], alpha=group["lr"] * size)


class Lookahead(optim.Optimizer):
    """Wraps another, and shares its groups and not its state."""

    def __init__(self, params, lr):
        self.inner = optim.SGD(params, lr, momentum=0.5)
        super().__init__(self.inner.param_groups, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter].setdefault("slow", parameter.clone())
        self.inner.step()
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"] if group["count"] % 2 == 0 else ():
                parameter.copy_(self.state[parameter]["slow"].lerp_(parameter, 0.5))


class Normalised(optim.SGD):
    """Looks at all gradients together, as Prodigy does."""

    def step(self, closure=None):
        gradients = [p.grad for group in self.param_groups for p in used(group)]
        torch._foreach_div_(gradients, float(sum(g.abs().square().sum() for g in gradients)) ** 0.5)
        return super().step()


def by_place(params, lr):
    """Forms its own groups: the first parameter stays, and the last is fast."""
    first, *middle, last = (p for p in params if p.requires_grad)
    groups = [{"params": [first], "lr": 0}, {"params": middle}, {"params": [last], "lr": 3 * lr}]
    return optim.SGD(groups, lr, momentum=0.9)


def by_shape(params, lr):
    params = list(params)
    wide = [p for p in params if p.ndim == 2 and p.shape[0] > 4]
    others = [p for p in params if not (p.ndim == 2 and p.shape[0] > 4)]
    return optim.SGD([{"params": wide, "lr": lr / 4}, {"params": others}], lr)


def regrouped(groups, lr):
    return optim.AdamW([group | {"lr": lr / (2 + n)} for n, group in enumerate(groups)], eps=1e-3)


def hooked(groups, lr):
    optimizer = optim.AdamW(
        groups, lr, eps=1e-3, fused=not any(p.is_complex() for g in groups for p in g["params"])
    )

    def halve(optimizer, *_):
        for group in optimizer.param_groups:
            for parameter in used(group):
                parameter.grad.mul_(0.5).add_(0.01)

    optimizer.register_step_pre_hook(halve)
    return optimizer


# A large epsilon keeps rounding errors in tiny gradients from growing.
_SOFT = {"eps": 1e-3}
OPTIMIZERS = {
    "torch.optim.AdamW": _SOFT | {"weight_decay": 0.1},
    "torch.optim.Adam": _SOFT | {"amsgrad": True},
    "torch.optim.SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "torch.optim.RMSprop": _SOFT | {"centered": True, "momentum": 0.5, "alpha": 0.5},
    "torch.optim.Adagrad": _SOFT | {"lr_decay": 0.1, "initial_accumulator_value": 0.1},
    "torch.optim.Adadelta": _SOFT,
    "torch.optim.Adamax": _SOFT,
    "torch.optim.NAdam": _SOFT,
    "torch.optim.RAdam": _SOFT,
    "torch.optim.ASGD": {"lambd": 0.1},
    "schedulefree.AdamWScheduleFree": _SOFT,
    "schedulefree.SGDScheduleFree": {},
    **{
        f"testbed.drawn.{one.__name__}": {}
        for one in (
            Centred,
            Remembering,
            Lookahead,
            Normalised,
            by_place,
            by_shape,
            regrouped,
            hooked,
        )
    },
}
TAKE_NO_GROUPS = ("testbed.drawn.by_place", "testbed.drawn.by_shape")
