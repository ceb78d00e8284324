"""The fork server's last import: it does once what each fork would otherwise do again."""

import gc
from pathlib import Path

import torch.distributed as dist

from trainer.planning import machines
from trainer.run import environment

environment.versions()
machines.built_in_kinds()
environment.git_commit(Path.cwd())
# torch looks through all installed packages for a backend, the first time that it is named.
for backend in filter(dist.is_backend_available, ("gloo", "nccl")):
    dist.distributed_c10d.BackendConfig(dist.Backend(backend))
# A full collection in a fork would copy every page that holds one of torch's objects.
gc.freeze()
gc.enable()
