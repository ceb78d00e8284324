# @package _global_
defaults:
  - override /model: hf

model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, context: 1024, dropout: 0, lora_rank: 0}
data:
  _target_: dpo.preferences
  path: ???
  tokenizer: ${model.path}
  max_length: ${model.context}
task:
  _target_: dpo.DPO
  reference: ${model.path}
  lora_rank: ${model.lora_rank}
  beta: 0.1
optimizer: {lr: 5.0e-6, weight_decay: 0}
train: {epochs: 1, global_batch: 16, micro_batch: 4}
eval: {every: 100}
