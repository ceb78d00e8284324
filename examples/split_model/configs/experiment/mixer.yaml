# @package _global_
model: {_target_: mixer.Mixer, width: 32, depth: 4}
data: {_target_: mixer.largest_of_eight, size: 5000}
optimizer: {lr: 3.0e-3}
train: {steps: 200, global_batch: 64}
log: {every: 50}
