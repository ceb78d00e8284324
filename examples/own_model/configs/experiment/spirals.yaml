# @package _global_
model:
  _target_: spirals.Net
  hidden: 64
  arms: ${data.arms}
data:
  _target_: spirals.spirals
  points: 5000
  arms: 3
task:
  _target_: spirals.FocalLoss
  gamma: 2.0
optimizer: {lr: 1.0e-2}
train: {steps: 300, global_batch: 64}
log: {every: 100}
