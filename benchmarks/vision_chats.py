"""Fine-tuning a vision-language model on questions about images, beside TRL.

All contenders train on the same batches, and take turns step by step. Each has one thread and
decodes its images itself, and a step is measured in CPU time, so other work disturbs it little.
"""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path

from finetune import HERE, print_rows, run
from PIL import Image
from race import Contender
from vision_chats_peer import BATCH, LORA_RANK, MODEL, PEERS, PROCESSOR, RATE

from trainer.config.compose import compose
from trainer.data.batching.order import SampleOrder
from trainer.data.formats import registry
from trainer.utils.seeds import derive_seed

RECORDS = 128


def write_records(folder: Path) -> list[dict]:
    """A photo-sized JPEG each, and passages of this project's manual of log-normal lengths."""
    words = (HERE.parent / "docs" / "tutorial.md").read_text().split()
    draw = random.Random(0)

    def message(role: str, median: int) -> list[dict]:
        count = min(200, max(2, round(median * draw.lognormvariate(0, 0.9))))
        start = draw.randrange(len(words) - count)
        return [{"role": role, "content": " ".join(words[start : start + count])}]

    records = []
    for number in range(RECORDS):
        colours = Image.frombytes("RGB", (8, 6), draw.randbytes(8 * 6 * 3))
        colours.resize((640, 480)).save(file := folder / f"{number}.jpg")
        texts = {"prompt": message("user", 12), "completion": message("assistant", 20)}
        records.append(texts | {"images": [str(file)]})
    (folder / "chats.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
    return records


def compare(mode: str, peers: list[str], steps: int, recompute: bool, scratch: Path) -> None:
    records = write_records(scratch)
    changes = json.dumps(PROCESSOR).replace('"', "")
    overrides = [
        *("model=hf", f"model.path={MODEL}", f"data.processor={changes}", "loader.workers=0"),
        f"model.lora_rank={LORA_RANK if mode == 'lora' else 0}",
        *("data=jsonl", f"data.path={scratch}/chats.jsonl", "data.val_fraction=0"),
        *(f"optimizer.lr={RATE[mode]}", "optimizer.weight_decay=0", "optimizer.betas=[0.9,0.999]"),
        *("schedule.warmup=0", "schedule.decay=constant", f"train.global_batch={BATCH}"),
        *(f"train.steps={RECORDS // BATCH}", "log.every=1", "checkpoint.every=1000"),
        *("train.device=cpu", f"run.dir={scratch}/pitstop/run"),
        f"train.activation_checkpointing={str(recompute).lower()}",
        "callbacks.turns._target_=vision_chats_peer.TakeTurns",
        f"callbacks.turns.folder={scratch}/pitstop",
    ]
    order = SampleOrder(RECORDS, derive_seed(0, "train")).indices(0, RECORDS)
    (scratch / "ordered.json").write_text(json.dumps([records[index] for index in order]))
    source = registry.load(compose(overrides)).train
    inputs, _ = source.batch(order[BATCH : BATCH * (steps + 1)], 0, 0)
    tokens = int(inputs["attention_mask"].sum())
    os.environ |= {"PYTHONPATH": f"{HERE}:{HERE.parent}", "OMP_NUM_THREADS": "1"}
    ours = Contender("Pitstop", ["-m", "trainer", *overrides], 1, scratch / "pitstop")
    contenders = [ours]
    for peer in peers:
        arguments = [str(HERE / "vision_chats_peer.py"), peer, mode, str(scratch), str(recompute)]
        contenders.append(Contender(PEERS[peer], arguments, 1, scratch / peer))
    losses = run(contenders, steps)
    print(f"\n{mode}, {steps} steps, {tokens} tokens\n")
    print("| | Tokens a CPU second | Pitstop's speed-up | Peak GiB | Largest difference in loss |")
    print("|---" * 5 + "|")
    print_rows(contenders, losses, tokens, decimals=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="*", choices=list(RATE), default=list(RATE))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--recompute", action="store_true", help="activation checkpointing in all")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    for mode in options.modes:
        with tempfile.TemporaryDirectory() as scratch:
            compare(mode, options.peers, options.steps, options.recompute, Path(scratch))


if __name__ == "__main__":
    main()
