# @package _global_
# Predict latencies, throughput and the KV cache for a table of serving runs.
#   python -m runner job=score_serving serving.runs=served.csv
stage: auto_settings
serving:
  runs: ???
auto_settings:
  workload: serving
  task: score
  runs: ${serving.runs}
