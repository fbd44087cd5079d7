"""nanotron's config."""

import yaml

from runner.stages.auto_settings.frameworks.framework import Framework, Training


def _write_config(training: Training) -> str:
    layout = training.layout
    mode = "REDUCE_SCATTER" if layout.sp else "ALL_REDUCE"
    parallelism = {"dp": layout.dp, "tp": layout.tp, "pp": layout.pp, "pp_engine": "1f1b", "tp_mode": mode}
    # Only where it is needed, since release 0.4 has no such key.
    if layout.recompute == "full":
        parallelism["recompute_layer"] = True
    config = {
        "parallelism": parallelism,
        "optimizer": {"zero_stage": layout.zero, "accumulate_grad_in_fp32": True},
        "tokens": {
            "micro_batch_size": layout.mbs,
            "batch_accumulation_per_replica": layout.microbatches,
            "sequence_length": training.seq_len,
        },
    }
    return yaml.safe_dump(config, sort_keys=False).strip()


NANOTRON = Framework("nanotron", _write_config, supports_experts=False)
