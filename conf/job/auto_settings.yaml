# @package _global_
# Find the fastest training layout that fits in memory.
#   python -m runner job=auto_settings model=llama3_70b device=b200 auto_settings.devices=64
defaults:
  - override /model: llama3_8b
  - override /device: h100_80gb

stage: auto_settings
