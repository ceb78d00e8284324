"""FSDP2 on a device mesh, with torch's tensor and pipeline parallelism."""

from trainer.strategies.fsdp.strategy import FSDP as build

__all__ = ["build"]
