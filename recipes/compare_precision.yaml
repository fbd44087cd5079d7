# Profile in float32 and bfloat16, then show the difference.
#   python -m runner recipe=compare_precision
steps:
  float32: {job: profile_model, profiler: quick}
  bfloat16: {job: profile_model, profiler: quick, profile.mixed_precision: bf16}
  diff:
    job: analyze_traces
    profile.traces: ${results.bfloat16.traces}
    profile.baseline: ${results.float32.traces}
