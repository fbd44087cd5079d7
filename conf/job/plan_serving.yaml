# @package _global_
# Find how many users a language model can serve.
#   python -m runner job=plan_serving model=llama3_70b device=h100_80gb serving.devices=2 serving.weights=fp8
defaults:
  - override /model: llama3_8b
  - override /device: h100_80gb

stage: auto_settings
auto_settings:
  workload: serving
