# Plan under a tight cap, train so, and compare the peaks.
#   python -m runner recipe=fit_and_profile
model: tiny_llama
steps:
  plan:
    job: auto_settings
    device: cpu
    memory: torch
    memory.cap_gib: 0.2
    auto_settings: {devices: 1, seq_len: 512, global_batch: 4, pin: {mbs: 4}}
  profile:
    job: profile_model
    profiler: quick
    profile:
      seq_len: ${results.plan.best.seq_len}
      mbs: ${results.plan.best.mbs}
      microbatches: ${results.plan.best.microbatches}
      recompute_layers: ${results.plan.best.recompute_layers.0}
      predicted_memory_gib: ${results.plan.best.allocated_gib}
