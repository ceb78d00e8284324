name: torchvision
