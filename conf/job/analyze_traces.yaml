# @package _global_
# Say where the time goes in existing traces.
#   python -m runner job=analyze_traces profile.traces=traces
stage: profile
profile:
  traces: ???
