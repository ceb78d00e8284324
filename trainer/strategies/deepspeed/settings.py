"""Starts DeepSpeed, and writes its config from ours."""

import logging
import warnings
from typing import Any

import deepspeed
import torch.distributed as dist
from omegaconf import OmegaConf

from trainer.config.schema.strategy import DeepSpeedConfig
from trainer.data.batching.loader import BatchSplit
from trainer.strategies import StrategyInputs
from trainer.utils.errors import InputError


def start() -> None:
    """Quietens DeepSpeed, and initialises its communication on the existing process group."""
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch.distributed.\w+` is deprecated", FutureWarning)
    # Otherwise the CPU backend compiles a C++ extension: a minute's wait, or no compiler at all.
    # The dictionary is replaced, because reading it probes every op: over a second at each restart.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    deepspeed.init_distributed(dist_backend=dist.get_backend(), verbose=False)


def engine_config(
    config: DeepSpeedConfig,
    setup: StrategyInputs,
    batch_split: BatchSplit,
    bf16: bool,
    parameters: int,
    grid: Any,
) -> dict[str, Any]:
    """DeepSpeed's config: our defaults, then the user's settings, then those that are fixed."""
    # DeepSpeed's default buckets are 2 GB each, whatever the model's size.
    bucket = min(max(parameters // 32, 1 << 18), 1 << 27)
    tuned = {
        "reduce_bucket_size": bucket,
        "overlap_comm": setup.world.device.type == "cuda" and config.pp == 1,
    }
    if config.zero == 3:
        tuned |= {"sub_group_size": bucket, "stage3_prefetch_bucket_size": bucket}
    defaults = {
        "steps_per_print": None,
        "zero_optimization": tuned,
        # From the third step on, this timer would wait for the GPU twice in each pass.
        "timers": {"throughput": {"enabled": False}},
    }
    zero: dict[str, Any] = {"stage": config.zero}
    if config.offload:
        zero["offload_optimizer"] = {
            "device": "cpu",
            "pin_memory": setup.world.device.type == "cuda",
        }
    passes = len(batch_split.ranges(setup.train.largest_batch))
    fixed: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": batch_split.micro_batch,
        "gradient_accumulation_steps": passes,
        # Always set, because DeepSpeed's default is not 0.
        "gradient_clipping": setup.train.clip or 0.0,
        # Without the check, ZeRO-1 and 2 apply a bf16 gradient that is not finite.
        "bf16": {"enabled": bf16, "check_grad_overflow": True},
        "zero_optimization": zero,
        # torch's own optimizers need no compiler, and give the other strategies' loss curve.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
    }
    # With 8 bits of precision, a sum of many terms stops growing.
    if bf16 and passes > 1:
        fixed["data_types"] = {"grad_accum_dtype": "fp32"}
    if bf16:
        fixed["communication_data_type"] = "fp32"
    merged: Any = OmegaConf.to_container(OmegaConf.merge(defaults, setup.engine_settings, fixed))
    try:
        deepspeed.DeepSpeedConfig(merged, grid)
    except (ValueError, AssertionError, TypeError, AttributeError) as error:
        reason = " ".join(str(error).partition("[type=")[0].split())
        raise InputError(f"DeepSpeed refuses {config.config}: {reason}") from None
    return merged
