# @package _global_
# Pack a warm cache for another machine.
#   python -m runner job=bundle_cache embed.inputs=cache embed.output=bundle.tar.gz
stage: embed
embed:
  task: bundle
  inputs: ???
