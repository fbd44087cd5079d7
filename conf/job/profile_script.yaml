# @package _global_
# Profile a training script as it is.
#   python -m runner profile -- python train.py --lr 1e-4
stage: profile
profile:
  script: ???
