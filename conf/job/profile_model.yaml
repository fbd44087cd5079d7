# @package _global_
# Profile a model in the built-in training loop.
#   python -m runner job=profile_model
defaults:
  - override /model: tiny_llama

stage: profile
