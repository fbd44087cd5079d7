# @package _global_
# Record the input shapes that a program's networks get.
#   python -m runner job=record_shapes warm.script=serve.py -- --port 8000
stage: warm
warm:
  script: ???
