"""accelerate's config for FSDP2."""

import math

import yaml

from runner.stages.auto_settings.frameworks.framework import Framework, Training


def _write_config(training: Training) -> str:
    layout = training.layout
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP",
        "mixed_precision": "bf16",
        "num_machines": math.ceil(layout.dp / training.devices_per_node),
        "num_processes": layout.dp,
        "fsdp_config": {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": layout.zero == 3,
            "fsdp_activation_checkpointing": layout.recompute == "full",
            "fsdp_cpu_ram_efficient_loading": True,
            "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        },
    }
    lines = [f"# Batches of {layout.mbs}, {layout.microbatches} a step, each one synced (sync_each_batch=True)."]
    if layout.dp > training.devices_per_node:
        lines.append("# Launch with each machine's --machine_rank and --main_process_ip.")
    return "\n".join([*lines, yaml.safe_dump(config, sort_keys=False).strip()])


FSDP = Framework("fsdp", _write_config)
