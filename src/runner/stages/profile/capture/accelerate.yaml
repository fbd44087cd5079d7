# Takes the place of the user's default config, which would change a run without a trace of it in the record.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
