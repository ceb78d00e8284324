"""Fine-tuning on chats of skewed lengths, beside a plain loop, transformers' Trainer and TRL.

All contenders train on the same batches, and take turns step by step. A step takes seconds, so
each stops itself after one, and is timed from when it is let go on.
"""

import argparse
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import transformers
from finetune_peers import BATCH, CONTEXT, LORA_RANK, MODEL, PEERS, RATE, STEP_LIMIT, model_path
from race import Contender, peak_resident_bytes, speedup
from torch.distributed.checkpoint import FileSystemReader

from trainer.config.compose import compose
from trainer.data import IGNORE
from trainer.data.batching.order import SampleOrder
from trainer.data.formats import registry
from trainer.utils.seeds import derive_seed

HERE = Path(__file__).parent


def write_chats(text: Path, file: Path) -> None:
    """Passages of the text as questions and answers, with log-normal numbers of words."""
    words = text.read_text().split()
    draw = random.Random(0)

    def message(role: str, median: int) -> dict:
        count = min(280, max(2, round(median * draw.lognormvariate(0, 0.9))))
        start = draw.randrange(len(words) - count)
        return {"role": role, "content": " ".join(words[start : start + count])}

    chats = ({"messages": [message("user", 16), message("assistant", 28)]} for _ in range(2000))
    file.write_text("".join(json.dumps(chat) + "\n" for chat in chats))


def write_mixture(folder: str) -> None:
    """A Qwen3-MoE of 360M random weights, with 8 of 64 experts active, and SmolLM2's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 512, "moe_intermediate_size": 384, "num_hidden_layers": 8}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "num_experts": 64}
    transformers.set_seed(0)
    config = transformers.Qwen3MoeConfig(vocab_size=len(tokenizer), **sizes, **heads)
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_batches(overrides: list[str], file: Path) -> list[int]:
    """Writes the run's records in its order, for the peers, and returns each step's tokens."""
    train = registry.load(compose(overrides)).train
    indices = SampleOrder(len(train), derive_seed(0, "train")).indices(0, BATCH * STEP_LIMIT)
    records = []
    for inputs, targets in zip(*train.batch(indices, 0, 0), strict=True):
        length = int((targets != IGNORE).nonzero().max()) + 1
        tokens = [*inputs[:length].tolist(), int(targets[length - 1])]
        records.append({"input_ids": tokens, "labels": [IGNORE, *targets[:length].tolist()]})
    file.write_text(json.dumps(records))
    return np.reshape([len(r["input_ids"]) for r in records], (-1, BATCH)).sum(1).tolist()


def take_a_step(contender: Contender) -> dict:
    process = contender.process
    if process.status() == psutil.STATUS_STOPPED:
        process.send_signal(signal.SIGCONT)
    if not os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]):
        sys.exit(f"{contender.name} ended early:\n{(contender.folder / 'output.log').read_text()}")
    return json.loads((contender.folder / "step.json").read_text())


def run(contenders: list[Contender], steps: int) -> dict[str, list[float]]:
    """Fills in the times and peaks, and returns the losses. The first step only warms up."""
    losses = {contender.name: [] for contender in contenders}
    order = random.Random(0)
    try:
        for contender in contenders:
            contender.start()
            take_a_step(contender)
        for _ in range(steps):
            for contender in order.sample(contenders, len(contenders)):
                step = take_a_step(contender)
                contender.step_seconds.append(step["seconds"])
                contender.peak_bytes = peak_resident_bytes(contender.process.pid)
                losses[contender.name].append(step["loss"])
    finally:
        for contender in contenders:
            if contender.process:
                contender.process.kill()
    return losses


def print_rows(contenders: list[Contender], losses: dict, tokens: int, decimals: int = 0) -> None:
    """One row of the table for each contender, against the first."""
    ours = contenders[0]
    for one in contenders:
        ratio = "" if one is ours else "{:.2f} ({:.2f} to {:.2f})".format(*speedup(ours, one))
        apart = np.abs(np.subtract(losses[one.name], losses[ours.name])).max()
        print(
            f"| {one.name} | {tokens / sum(one.step_seconds):.{decimals}f} | {ratio} "
            f"| {one.peak_bytes / 2**30:.2f} | {apart:.0e} |",
            flush=True,
        )


def checkpoint_sizes(text: Path) -> None:
    """Prints a LoRA checkpoint's bytes over those of the adapters and their two moments."""
    for rank in (4, LORA_RANK):
        with tempfile.TemporaryDirectory() as scratch:
            write_chats(text, Path(scratch, "chats.jsonl"))
            model = ("model=hf", f"model.path={MODEL}", f"model.lora_rank={rank}")
            data = ("data=jsonl", "data.path=chats.jsonl", "eval.every=0", "run.dir=run")
            line = [sys.executable, "-m", "trainer", *model, *data, "train.global_batch=1"]
            subprocess.run([*line, "train.steps=1"], cwd=scratch, check=True, capture_output=True)
            (folder,) = Path(scratch).glob("run/checkpoints/step_*")
            size = sum(file.stat().st_size for file in folder.iterdir())
            tensors = FileSystemReader(folder).read_metadata().state_dict_metadata
            adapters = sum(
                4 * one.size.numel()
                for key, one in tensors.items()
                if re.match(r"model.*lora_", key)
            )
            print(f"rank {rank}: {size / 1e6:.1f} MB, {size / (3 * adapters):.3f} times that state")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare")
    parser.add_argument("--modes", nargs="*", choices=RATE, default=list(RATE))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--at-once", type=int, default=3, help="how many peers fit into memory")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    if "lora" in options.modes:
        checkpoint_sizes(options.text)
    for mode in options.modes:
        print(f"\n{mode}, {options.steps} steps\n")
        print("| | Tokens/s | Pitstop's speed-up | Peak GiB | Largest difference in loss |")
        print("|---" * 5 + "|")
        for first in range(0, len(options.peers) or 1, options.at_once):
            with tempfile.TemporaryDirectory() as scratch:
                peers = options.peers[first : first + options.at_once]
                compare(mode, peers, options, Path(scratch))


def compare(mode: str, peers: list[str], options: argparse.Namespace, scratch: Path) -> None:
    write_chats(options.text, scratch / "chats.jsonl")
    if mode == "mixture":
        write_mixture(model_path(mode, scratch))
    overrides = [
        *("model=hf", f"model.path={model_path(mode, scratch)}", f"model.context={CONTEXT}"),
        f"model.lora_rank={0 if mode == 'full' else LORA_RANK}",
        *("data=jsonl", f"data.path={scratch}/chats.jsonl", f"train.global_batch={BATCH}"),
        *(f"optimizer.lr={RATE[mode]}", "optimizer.weight_decay=0", "optimizer.betas=[0.9,0.999]"),
        *("schedule.warmup=0", "schedule.decay=constant", f"train.steps={STEP_LIMIT}"),
        *("eval.every=0", "log.every=1", "checkpoint.every=1000", "train.device=cpu"),
        "callbacks.turns._target_=finetune_peers.TakeTurns",
        f"callbacks.turns.folder={scratch}/pitstop",
        f"run.dir={scratch}/pitstop/run",
    ]
    tokens = write_batches(overrides, scratch / "records.json")[1 : options.steps + 1]
    os.environ["PYTHONPATH"] = str(HERE)
    ours = Contender("Pitstop", ["-m", "trainer", *overrides], 1, scratch / "pitstop")
    contenders = [ours]
    for peer in peers:
        arguments = [str(HERE / "finetune_peers.py"), peer, mode, str(scratch)]
        contenders.append(Contender(PEERS[peer], arguments, 1, scratch / peer))
    losses = run(contenders, options.steps)
    print_rows(contenders, losses, sum(tokens))
    lengths = [len(r["input_ids"]) for r in json.loads((scratch / "records.json").read_text())]
    print(
        f"(median {statistics.median(lengths):.0f} tokens, longest {max(lengths)})", file=sys.stderr
    )


if __name__ == "__main__":
    main()
