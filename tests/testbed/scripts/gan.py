"""Two models, two optimizers, a scaler and torchdata's loader, with a loop for each epoch."""

import mishaps
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import softplus
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from trainer import attach

dist.init_process_group("gloo")
torch.manual_seed(0)
samples = torch.randn(128, 2) + 3
forger, critic = (
    nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, n)))
    for n in (2, 1)
)
forging = torch.optim.Adam(forger.parameters(), 0.01)
judging = torch.optim.RMSprop(critic.parameters(), 0.01)
decay = torch.optim.lr_scheduler.ExponentialLR(forging, 0.5)
scaler = torch.amp.GradScaler("cpu", growth_interval=3)
sampler = StatefulDistributedSampler(samples)
loader = StatefulDataLoader(samples, batch_size=4, sampler=sampler)
torch.manual_seed(dist.get_rank())


def endless():
    while True:
        yield from loader
        sampler.set_epoch(run.step // len(loader))


def update(optimizer, loss):
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)


run = attach(
    forger=forger,
    critic=critic,
    forging=forging,
    judging=judging,
    decay=decay,
    scaler=scaler,
    loader=loader,
)
sampler.set_epoch(max(0, run.step - 1) // len(loader))
reals = endless()
for epoch in range(2):
    for step in run.steps((epoch + 1) * len(loader)):
        mishaps.before_step(step)
        real = next(reals)
        fake = forger(torch.randn(4, 2))
        scores = critic(torch.cat([real, fake.detach()]))
        loss_critic = softplus(-scores[:4]).mean() + softplus(scores[4:]).mean()
        update(judging, loss_critic)
        loss_forger = softplus(-critic(fake)).mean()
        update(forging, loss_forger)
        scaler.update()
        run.log(loss_critic=loss_critic, loss_forger=loss_forger)
    decay.step()
both = nn.ModuleDict({"forger": forger.module, "critic": critic.module})
mishaps.keep(both.state_dict(), scale=scaler.get_scale())
dist.destroy_process_group()
