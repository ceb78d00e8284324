"""transformers' Trainer with a collator that masks at random, or with `sft` TRL's."""

import sys

import mishaps
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

transformers.set_seed(0)
words = ["<pad>", "<eos>", "<mask>", *"abcdefghijklmnopqrstuvwxyz"]
core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
core.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", mask_token="<mask>"
)
rows = [torch.randint(3, len(words), (5 + n % 6,)).tolist() for n in range(76)]
sizes = {"vocab_size": len(words), "hidden_size": 16, "intermediate_size": 32, "pad_token_id": 0}
sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
settings = {
    "output_dir": str(mishaps.FOLDER / "output"),
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 26,
    "learning_rate": 0.01,
    "warmup_steps": 3,
    "logging_steps": 3,
    "eval_strategy": "steps",
    "eval_steps": 4,
    "save_strategy": "no",
    "use_cpu": True,
    "ddp_backend": "gloo" if "alone" not in sys.argv else None,
    "disable_tqdm": True,
    "report_to": [],
}


class Mishaps(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, **_):
        mishaps.before_step(state.global_step)


if "sft" in sys.argv:
    import datasets
    import trl

    texts = datasets.Dataset.from_dict({"text": [tokenizer.decode(row) for row in rows]})
    config = transformers.LlamaConfig(attention_dropout=0.2, tie_word_embeddings=True, **sizes)
    trainer = trl.SFTTrainer(
        transformers.LlamaForCausalLM(config),
        trl.SFTConfig(bf16=False, dataloader_num_workers=1, **settings),
        train_dataset=texts,
        eval_dataset=texts.select(range(4)),
        processing_class=tokenizer,
    )
else:
    samples = [{"input_ids": row} for row in rows]
    trainer = transformers.Trainer(
        transformers.BertForMaskedLM(transformers.BertConfig(**sizes)),
        transformers.TrainingArguments(**settings),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5),
        train_dataset=samples,
        eval_dataset=samples[:4],
    )
trainer.add_callback(Mishaps())
if mishaps.ATTACHES:
    from trainer import attach

    attach(trainer)
trainer.train()
history = trainer.state.log_history
logged = {key: [row[key] for row in history if key in row] for key in ("loss", "eval_loss")}
mishaps.keep(trainer.model.state_dict(), **logged, train_loss=history[-1]["train_loss"])
