# The root of every job. Defaults live in the dataclasses; the groups hold differences.
defaults:
  - _self_
  - device: auto
  - model: null
  - shape_grid: square
  - profiler: default
  - memory: megatron
  - job: null

hydra:
  # Empty means outputs/<date>/<time>_<name>_<suffix>, which runs started in the same second do not share.
  run:
    dir: ""
  sweep:
    dir: ""
