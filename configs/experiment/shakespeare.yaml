# @package _global_
# The settings of nanoGPT's CPU run. Needs data.path=FILE: Tiny Shakespeare is
# data/tinyshakespeare/input.txt in the GitHub repository karpathy/char-rnn.
defaults:
  - override /model: gpt
  - override /data: text

model: {layers: 4, heads: 4, width: 128, context: 64, bias: false, dropout: 0.0, tie: true}
data: {tokenizer: char, val_fraction: 0.1}
train: {steps: 2000, global_batch: 12, clip: 1.0}
optimizer: {lr: 1.0e-3, betas: [0.9, 0.99], weight_decay: 0.1}
schedule: {warmup: 100, decay: cosine, final_ratio: 0.1}
eval: {every: 1000}
