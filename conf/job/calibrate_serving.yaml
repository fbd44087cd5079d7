# @package _global_
# Fit the predictions for serving to your own measured runs.
#   python -m runner job=calibrate_serving serving.runs=served.csv
stage: auto_settings
serving:
  runs: ???
auto_settings:
  workload: serving
  task: calibrate
  runs: ${serving.runs}
