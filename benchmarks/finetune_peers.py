"""The other ways to fine-tune that `finetune.py` times. They read records that are tokenised."""

import json
import os
import signal
import sys
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 1024
BATCH = 8
STEP_LIMIT = 40
LORA_RANK = 8
RATE = {"full": 2e-5, "lora": 2e-4, "mixture": 2e-4}
PEERS = {
    "trainer_single": "Trainer, one record a pass",
    "trl_single": "TRL, one record a pass",
    "trainer_flat": "Trainer, `DataCollatorWithFlattening`",
    "loop": "Plain loop, padded to the batch's longest",
    "trl_flat": "TRL, `padding_free`",
}


def model_path(mode, scratch):
    return f"{scratch}/mixture" if mode == "mixture" else MODEL


class TakeTurns:
    """Reports each step's time and loss, and then stops this process until it is let go on."""

    def __init__(self, folder):
        self.file = Path(folder, "step.json")
        self.began = time.perf_counter()

    def step_done(self, loss):
        self.file.write_text(
            json.dumps({"loss": loss, "seconds": time.perf_counter() - self.began})
        )
        os.kill(os.getpid(), signal.SIGSTOP)
        self.began = time.perf_counter()

    def on_step(self, run):
        self.step_done(run.metrics["loss"])


def plain_loop(model, tokenizer, records, rate, turns):
    import torch
    import transformers

    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, rate, weight_decay=0, fused=True)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    for first in range(0, len(records), BATCH):
        loss = model(**collate(records[first : first + BATCH])).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        turns.step_done(loss.item())


def with_a_trainer(peer, model, tokenizer, records, rate, turns):
    import datasets
    import transformers

    class Report(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            turns.step_done(float(logs["loss"]))

    library, form = peer.split("_")
    at_once = 1 if form == "single" else BATCH
    settings = {
        "output_dir": turns.file.parent,
        "per_device_train_batch_size": at_once,
        "gradient_accumulation_steps": BATCH // at_once,
        "train_sampling_strategy": "sequential",
        "optim": "adamw_torch_fused",
        "learning_rate": rate,
        "lr_scheduler_type": "constant",
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    common = {"train_dataset": datasets.Dataset.from_list(records), "callbacks": [Report()]}
    if library == "trl":
        import trl

        arguments = trl.SFTConfig(**settings, padding_free=form == "flat", max_length=None)
        trl.SFTTrainer(model, arguments, processing_class=tokenizer, **common).train()
        return
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    if form == "flat":
        collate = transformers.DataCollatorWithFlattening()
    arguments = transformers.TrainingArguments(**settings)
    transformers.Trainer(model, arguments, data_collator=collate, **common).train()


def main(peer, mode, scratch):
    import torch
    import transformers

    records = json.loads(Path(scratch, "records.json").read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    path = model_path(mode, scratch)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).train()
    # With a cache, transformers lets flattened records attend to each other.
    model.config.use_cache = False
    if mode != "full":
        import peft

        lora = peft.LoraConfig(
            r=LORA_RANK,
            lora_alpha=2 * LORA_RANK,
            target_modules="all-linear",
            task_type="CAUSAL_LM",
        )
        model = peft.get_peft_model(model, lora)
    arguments = (model, tokenizer, records, RATE[mode], TakeTurns(Path(scratch, peer)))
    if peer == "loop":
        plain_loop(*arguments)
    else:
        with_a_trainer(peer, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
