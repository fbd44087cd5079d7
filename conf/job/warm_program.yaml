# @package _global_
# Make an unchanged program faster under `exec`.
#   python -m runner warm -- python serve.py --port 8000
stage: warm
warm:
  mode: program
  script: ???
