# @package _global_
# Profile a training script as it is.
#   python -m runner job=profile_script profile.script=train.py -- --lr 1e-4
stage: profile
profile:
  script: ???
