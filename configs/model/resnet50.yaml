# @package _global_
# ResNet-50 for 90 epochs of ImageNet, with the batch, rate and decay of arXiv 1512.03385 and a
# cosine schedule.
model: {name: torchvision, arch: resnet50, classes: 1000}
data:
  name: images
  image_size: 224
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  transforms:
    - {_target_: torchvision.transforms.v2.RandomResizedCrop, size: 224}
    - {_target_: torchvision.transforms.v2.RandomHorizontalFlip}
train: {steps: 450000, global_batch: 256, norm_batch: 32, clip: null}
optimizer: {_target_: torch.optim.SGD, lr: 0.1, momentum: 0.9, weight_decay: 1.0e-4}
schedule: {final_ratio: 0.0}
eval: {every: 5000}
