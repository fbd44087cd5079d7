# Warm and ship a program's cache, and fail on any miss.
#   python -m runner recipe=ship_program warm.script=serve.py
steps:
  warm: {job: warm_program}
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
