# @package _global_
# Fit the serving planner to your measured runs.
#   python -m runner job=calibrate_serving serving.runs=runs.csv
stage: auto_settings
serving:
  runs: ???
auto_settings:
  workload: serving
  task: calibrate
  runs: ${serving.runs}
