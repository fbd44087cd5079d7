"""A layout in each framework's own words, ready to paste."""

from typing import Any

import yaml

from runner.stages.auto_settings.model.architecture import Architecture
from runner.stages.auto_settings.result import Layout
from runner.stages.auto_settings.settings import AutoSettingsJob


def framework_settings(job: AutoSettingsJob, model: Architecture, layout: Layout) -> str:
    if job.memory.framework == "fsdp":
        batches = f"# Batches of {layout.mbs}, {layout.microbatches} a step, each one synced (sync_each_batch=True)."
        if layout.dp > job.auto_settings.devices_per_node:
            batches += "\n# Launch with each machine's --machine_rank and --main_process_ip."
        return f"{batches}\n{_yaml(_accelerate(job, layout))}"
    if job.memory.framework == "nanotron":
        return _yaml(_nanotron(job, layout))
    flags = " \\\n".join(_megatron(job, model, layout))
    counts = [count // layout.vpp for count in layout.recompute_layers]
    if job.memory.recompute_count == "shared" or len(set(counts)) == 1:
        return " \\\n".join([flags, *_recompute(max(counts))]) if any(counts) else flags
    own = (
        f"# ranks of stage {stage} add: {' '.join(_recompute(count))}" for stage, count in enumerate(counts) if count
    )
    return "\n".join([flags, *own])


def _recompute(count: int) -> list[str]:
    return ["--recompute-granularity full --recompute-method block", f"--recompute-num-layers {count}"]


def _megatron(job: AutoSettingsJob, model: Architecture, layout: Layout) -> list[str]:
    settings, split = job.auto_settings, layout.stage_layers
    flags = [f"--tensor-model-parallel-size {layout.tp}", f"--pipeline-model-parallel-size {layout.pp}"]
    if len(set(split)) == 1:
        flags += [f"--num-layers-per-virtual-pipeline-stage {split[0] // layout.vpp}"] * (layout.vpp > 1)
    elif len(set(split[1:-1])) <= 1:
        flags += [f"--decoder-first-pipeline-num-layers {split[0]}", f"--decoder-last-pipeline-num-layers {split[-1]}"]
        flags += [f"--num-virtual-stages-per-pipeline-rank {layout.vpp}"] * (layout.vpp > 1)
    else:
        chunks = "|".join(f"t*{count // layout.vpp}" for count in split * layout.vpp)
        flags.append(f"--pipeline-model-parallel-layout 'E{chunks},L'")
    if layout.cp > 1:
        all_to_all = model.takes_all_to_all(layout.tp, layout.cp)
        if job.memory.framework == "mindspeed":
            how = f"--context-parallel-algo {'ulysses_cp_algo' if all_to_all else 'megatron_cp_algo'}"
        else:
            how = f"--cp-comm-type {'a2a' if all_to_all else 'p2p'}"
        flags.append(f"--context-parallel-size {layout.cp} {how}")
    if model.experts:
        flags += [f"--expert-model-parallel-size {layout.ep}", "--moe-token-dispatcher-type alltoall"]
    flags += ["--sequence-parallel"] * layout.sp + ["--use-distributed-optimizer"] * (layout.zero == 1)
    flags += [f"--micro-batch-size {layout.mbs} --global-batch-size {settings.global_batch}"]
    flags += [f"--seq-length {settings.seq_len} --bf16" + " --use-flash-attn" * job.memory.flash_attention]
    flags += ["--cross-entropy-loss-fusion"] * (job.memory.framework == "megatron")
    return flags + ["--recompute-granularity selective"] * (layout.recompute == "selective")


def _accelerate(job: AutoSettingsJob, layout: Layout) -> dict[str, Any]:
    return {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP",
        "mixed_precision": "bf16",
        "num_machines": -(-layout.dp // job.auto_settings.devices_per_node),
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


def _nanotron(job: AutoSettingsJob, layout: Layout) -> dict[str, Any]:
    mode = "REDUCE_SCATTER" if layout.sp else "ALL_REDUCE"
    parallelism = {"dp": layout.dp, "tp": layout.tp, "pp": layout.pp, "pp_engine": "1f1b", "tp_mode": mode}
    # Only where it is needed, since release 0.4 has no such key.
    recomputing = {"recompute_layer": True} if layout.recompute == "full" else {}
    return {
        "parallelism": {**parallelism, **recomputing},
        "optimizer": {"zero_stage": layout.zero, "accumulate_grad_in_fp32": True},
        "tokens": {
            "micro_batch_size": layout.mbs,
            "batch_accumulation_per_replica": layout.microbatches,
            "sequence_length": job.auto_settings.seq_len,
        },
    }


def _yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(settings, sort_keys=False).strip()
