# @package _global_
# Needs data.path=DIR with the four IDX files; add data.download=true to fetch them.
defaults:
  - override /model: cnn
  - override /data: torchvision

model: {channels: [32, 64], hidden: 256, dropout: 0.3}
data: {dataset: FashionMNIST, mean: 0.286, std: 0.353}
train: {steps: 2000, global_batch: 192}
optimizer: {lr: 3.0e-3, weight_decay: 0.05}
schedule: {warmup: 100, decay: cosine, final_ratio: 0.0}
eval: {every: 1000}
log: {every: 50}
