"""TRL's `SFTTrainer`, as `vision_chats.py` times it."""

import json
import os
import signal
import sys
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
BATCH = 4
LORA_RANK = 8
RATE = {"full": 2e-5, "lora": 2e-4}
# One small tile for each image, so that a CPU takes a step in seconds.
PROCESSOR = {
    "do_image_splitting": False,
    "size": {"longest_edge": 256},
    "max_image_size": {"longest_edge": 256},
    "image_seq_len": 16,
}
PEERS = {
    "single": "TRL, one record a pass",
    "padded": "TRL, one padded pass",
}


class TakeTurns:
    """Reports each step's loss and CPU time, and then stops this process until it is let go on."""

    def __init__(self, folder):
        self.file = Path(folder, "step.json")
        self.began = time.process_time()

    def step_done(self, loss):
        seconds = time.process_time() - self.began
        self.file.write_text(json.dumps({"loss": loss, "seconds": seconds}))
        os.kill(os.getpid(), signal.SIGSTOP)
        self.began = time.process_time()

    def on_step(self, run):
        self.step_done(run.metrics["loss"])


def main(peer, mode, scratch, recompute):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    turns = TakeTurns(Path(scratch, peer))

    class Report(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            turns.step_done(float(logs["loss"]))

    records = datasets.Dataset.from_list(json.loads(Path(scratch, "ordered.json").read_text()))
    at_once = BATCH if peer == "padded" else 1
    arguments = trl.SFTConfig(
        output_dir=turns.file.parent,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=BATCH // at_once,
        gradient_checkpointing=recompute == "True",
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        learning_rate=RATE[mode],
        lr_scheduler_type="constant",
        max_length=None,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    lora = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
    trl.SFTTrainer(
        transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32),
        arguments,
        train_dataset=records.cast_column("images", datasets.List(datasets.Image())),
        processing_class=transformers.AutoProcessor.from_pretrained(MODEL, **PROCESSOR),
        peft_config=lora if mode == "lora" else None,
        callbacks=[Report()],
    ).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
