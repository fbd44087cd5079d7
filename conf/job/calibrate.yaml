# @package _global_
# Fit the predictions to your own measured runs.
#   python -m runner job=calibrate device=b200 auto_settings.runs=runs.csv
stage: auto_settings
auto_settings:
  task: calibrate
  runs: ???
