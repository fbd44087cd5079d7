# @package _global_
# Put MegEngine cache dumps, or any files, into a C++ header.
#   python -m runner job=embed_cache embed.inputs=dumps embed.output=cache_data.h
stage: embed
embed:
  inputs: ???
