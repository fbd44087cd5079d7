# @package _global_
# Verify a bundle and merge it into this machine's cache.
#   python -m runner job=restore_cache embed.inputs=bundle.tar.gz
stage: embed
embed:
  task: restore
  inputs: ???
