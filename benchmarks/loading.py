"""A rank's host memory while it loads a mixture of experts, and the command's while it exports.

Each figure is the growth of a fresh process's peak, from after its imports.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import torch
import transformers
from race import peak_resident_bytes

from trainer.checkpoint.export import export_checkpoint
from trainer.config.schema.model import HFModelConfig
from trainer.data import DataInfo
from trainer.distributed.shards import TensorShard
from trainer.models import hf, initial

RANKS = 8
SIZES = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 64, "vocab_size": 8192}


def write(folder: Path, **sizes: int) -> tuple[int, int]:
    """Saves a Qwen3-MoE in bf16. Returns its bytes in fp32, and those of its largest tensor."""
    config = transformers.Qwen3MoeConfig(**sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "model")
    np.save(folder / "tokens.npy", np.arange(64))
    overrides = "model=hf model.path=model model.context=8 data=tokens data.path=tokens.npy "
    overrides += "data.vocab_size=64 data.val_fraction=0 optimizer=sgd optimizer.momentum=0 "
    overrides += "train.global_batch=1 train.steps=1 eval.every=0 train.device=cpu run.dir=run"
    line = [sys.executable, "-m", "trainer", *overrides.split()]
    subprocess.run(line, cwd=folder, check=True, capture_output=True)
    return 4 * model.num_parameters(), 4 * max(p.numel() for p in model.parameters())


def load_a_share(folder: Path) -> list[torch.Tensor]:
    model = hf.build(HFModelConfig(path=str(folder / "model")), DataInfo(""))
    held = []
    for name, parameter in model.named_parameters():
        shard = TensorShard.whole(parameter.shape).chunk(0, 0, RANKS)
        held.append(torch.empty(shard.size))
        initial.fill(model, 0, name, shard.holding(held[-1]))
    return held


def export(folder: Path) -> None:
    export_checkpoint(str(folder / "run"), None, None, "fp32")


def their_load(folder: Path) -> None:
    transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)


def growth(work, small: Path, large: Path) -> int:
    """The small model comes first, so that the imports do not count."""
    work(small)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = psutil.Process().memory_info().rss
    work(large)
    return peak_resident_bytes(os.getpid()) - before


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        write(small, **dict.fromkeys(SIZES, 64), num_hidden_layers=1)
        whole, largest = write(large, **SIZES, num_hidden_layers=6)
        print(f"{whole / 2**20:.0f} MiB in fp32, and {largest / 2**20:.0f} in its largest tensor\n")
        print("| | MiB | Over its share and the largest tensor |\n|---|---|---|")
        cases = {
            f"One rank of {RANKS} loads": (load_a_share, whole / RANKS),
            "`from_pretrained`": (their_load, whole / RANKS),
            "`pitstop export`": (export, 0),
        }
        for name, (work, share) in cases.items():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                used = pool.apply(growth, (work, small, large))
            print(f"| {name} | {used / 2**20:.0f} | {used / (share + largest):.2f} |", flush=True)


if __name__ == "__main__":
    main()
