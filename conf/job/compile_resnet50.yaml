# @package _global_
# Compile ResNet-50 for a range of batches, and check it.
#   python -m runner job=compile_resnet50
defaults:
  - override /model: resnet50
  - override /shape_grid: resnet50

stage: warm
warm:
  mode: aot
