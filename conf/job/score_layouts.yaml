# @package _global_
# Predict memory and time for a table of layouts.
#   python -m runner job=score_layouts device=b200 auto_settings.runs=runs.csv
stage: auto_settings
auto_settings:
  task: score
  runs: ???
