# @package _global_
# Find changes that make an unedited script train faster.
#   python -m runner tune -- python train.py --epochs 3
stage: profile
profile:
  script: ???
  tune: true
profiler:
  wait: 3
  warmup: 1
  active: 3
