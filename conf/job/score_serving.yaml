# @package _global_
# Predict a table of serving runs.
#   python -m runner job=score_serving serving.runs=runs.csv
stage: auto_settings
serving:
  runs: ???
auto_settings:
  workload: serving
  task: score
  runs: ${serving.runs}
