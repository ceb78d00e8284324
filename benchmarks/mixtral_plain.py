"""transformers' Mixtral in a plain loop: `mixtral_plain.py EXPERTS_IMPLEMENTATION FUSED LOG`."""

import itertools
import json
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

SIZES = {"layers": 4, "heads": 8, "width": 256, "hidden": 512, "experts": 8, "context": 256}
BATCH = 4
VOCABULARY = 256


def main(implementation, fused, log):
    config = transformers.MixtralConfig(
        vocab_size=VOCABULARY,
        hidden_size=SIZES["width"],
        intermediate_size=SIZES["hidden"],
        num_hidden_layers=SIZES["layers"],
        num_attention_heads=SIZES["heads"],
        num_key_value_heads=SIZES["heads"],
        num_local_experts=SIZES["experts"],
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused == "fused" or None)
    for step in itertools.count(1):
        tokens = torch.randint(VOCABULARY, (BATCH, SIZES["context"] + 1))
        logits = model(tokens[:, :-1]).logits
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with Path(log).open("a") as file:
            print(json.dumps({"step": step, "time": time.time(), "loss": loss.item()}), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
