# @package _global_
# Show or extract what a dump, header or bundle holds.
#   python -m runner job=inspect_cache embed.inputs=bundle.tar.gz
stage: embed
embed:
  task: inspect
  inputs: ???
