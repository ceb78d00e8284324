"""Keeps a job that was given GPUs from training on the CPU because it cannot use them."""

import os

import torch

from trainer.utils.errors import brief


def count_gpus(choice: str) -> tuple[int, str | None]:
    """The number of GPUs that torch shows, and if there is none, the message of `missing_gpus`."""
    count = torch.cuda.device_count()
    return count, None if count else missing_gpus(choice)


def missing_gpus(choice: str) -> str | None:
    """Under `train.device=auto`: a message if the job has GPUs and torch can use none of them."""
    if choice != "auto" or not (allocated := _allocated()) or torch.cuda.is_available():
        return None
    try:
        torch.cuda.init()
        reason = "it finds no device"
    except (RuntimeError, AssertionError) as error:
        reason = brief(error)
    return (
        f"this job has GPUs ({allocated}), but torch {torch.__version__} cannot use them: "
        f"{reason}. Check nvidia-smi in the job, or set train.device=cpu"
    )


def _allocated() -> str | None:
    """The variable by which Slurm, our manifest or a container's runtime names the job's GPUs."""
    for name in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS"):  # Their numbers, so 0 is one GPU.
        if value := os.environ.get(name):
            return f"{name}={value}"
    for name in ("SLURM_GPUS_ON_NODE", "PITSTOP_GPUS"):
        if (value := os.environ.get(name, "0")) not in ("", "0"):
            return f"{name}={value}"
    # An image sets `all` whether or not there are any.
    value = os.environ.get("NVIDIA_VISIBLE_DEVICES", "")
    return f"NVIDIA_VISIBLE_DEVICES={value}" if value.startswith(("GPU-", "MIG-")) else None
