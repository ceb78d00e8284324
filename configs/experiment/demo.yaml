# @package _global_
# A byte-level GPT on the source of Python's standard library: nothing to download.
defaults:
  - override /model: gpt
  - override /data: text

model: {layers: 2, heads: 4, width: 128, context: 64, bias: false}
data:
  path: ${python_stdlib:}
  pattern: "*.py"
  tokenizer: byte
  val_fraction: 0.01
train: {steps: 1200, global_batch: 16, compile: false}
optimizer: {lr: 3.0e-3, betas: [0.9, 0.99], weight_decay: 0.1}
schedule: {warmup: 50}
eval: {every: 400}
log: {every: 20}
wandb: {mode: disabled}
