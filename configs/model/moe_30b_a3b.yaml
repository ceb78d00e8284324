# @package _global_
# 30B parameters with 3B active. It is model=qwen3_30b_a3b with half the attention heads.
model:
  name: llama
  layers: 48
  heads: 16
  kv_heads: 4
  width: 2048
  hidden: 768
  experts: 128
  active_experts: 8
  context: 4096
  vocab_size: 151936
  rope_theta: 1000000
  tie: false
strategy: {name: auto}
train: {steps: 50000, global_batch: 1024}
optimizer: {lr: 3.0e-4, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {warmup: 2000}
cluster: {gpu: H100, gpus: 64}
