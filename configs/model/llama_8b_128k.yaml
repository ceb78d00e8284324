# @package _global_
# The shape of model=llama_8b at a context of 128k, with rotary frequencies slowed to match.
model:
  name: llama
  layers: 32
  heads: 32
  kv_heads: 8
  width: 4096
  hidden: 14336
  context: 131072
  vocab_size: 128256
  rope_theta: 8000000
  tie: false
strategy: {name: auto}
train: {steps: 2000, global_batch: 64}
optimizer: {lr: 3.0e-5, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {warmup: 100}
cluster: {gpu: H100, gpus: 64}
