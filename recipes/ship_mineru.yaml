# Warm MinerU, bundle and restore it, and check the copy.
#   python -m runner recipe=ship_mineru
steps:
  warm: {job: warm_mineru}
  bundle:
    job: bundle_cache
    embed.inputs: ["${results.warm.cache_dir}"]
  restore:
    job: restore_cache
    embed.inputs: ["${results.bundle.output}"]
    embed.output: ${results.bundle.output}.restored
  verify:
    extends: warm
    warm: {check: true, fresh: false, cache_dir: "${results.restore.output}"}
