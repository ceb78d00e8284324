"""Imports in the fork server what `torch.compile` would import in each restart on a GPU."""

import importlib

import torch

if torch.cuda.device_count():
    for name in ("_functorch.aot_autograd", "_inductor.pattern_matcher", "_inductor.debug"):
        importlib.import_module(f"torch.{name}")
