"""`pitstop sample` beside `generate` of transformers: the same greedy tokens, in turns."""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import transformers

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from figures import spread
from testbed.helpers import Run

from trainer.training import inference
from trainer.training.generation import TextGenerator

QUESTION = [{"role": "user", "content": "Write a long story about a race in the rain."}]


def timed(function, seconds):
    def call(*args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return result

    return call


def untrained_run(model, scratch):
    """A run on chats whose weights are still the model's."""
    chat = {"messages": [*QUESTION, {"role": "assistant", "content": "It rained."}]}
    (scratch / "chats.jsonl").write_text(f"{json.dumps(chat)}\n" * 20)
    data = ("data=jsonl", f"data.path={scratch}/chats.jsonl", "train.global_batch=1")
    still = ("train.steps=1", "optimizer=sgd", "optimizer.lr=1e-30")
    with contextlib.redirect_stdout(sys.stderr):
        return Run(scratch / "run").train("model=hf", f"model.path={model}", *data, *still)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    inputs = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    greedy = {"tokens": options.tokens, "temperature": 0, "top_k": 0, "seed": 0}
    ours, theirs = [], []
    # Neither side's time includes loading the model.
    clock = mock.patch.object(TextGenerator, "generate", timed(TextGenerator.generate, ours))
    with tempfile.TemporaryDirectory() as scratch, clock:
        run = untrained_run(options.model, Path(scratch))
        for _ in range(options.rounds):
            text = inference.sample(
                str(run.path), None, [], prompt=QUESTION[0]["content"], **greedy
            )
            generate = timed(model.generate, theirs)
            tokens = generate(**inputs, max_new_tokens=options.tokens, do_sample=False)
            answer = tokens[0, inputs["input_ids"].shape[1] :]
            assert text == tokenizer.decode(answer, skip_special_tokens=True)
    print(f"| {len(answer)} tokens | Seconds | Over `generate` |\n|---|---|---|")
    print(f"| `generate` | {spread(theirs)} | |")
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    print(f"| `pitstop sample` | {spread(ours)} | {spread(ratios)} |")


if __name__ == "__main__":
    main()
