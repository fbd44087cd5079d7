"""MindSpeed: Megatron on Ascend, with its own fused kernels and memory savers."""

from runner.stages.auto_settings.frameworks.framework import Files, Framework, Training
from runner.stages.auto_settings.frameworks.megatron_flags import left_out, write_flags


def _write_settings(training: Training) -> Files:
    job, layout, model = training.job, training.layout, training.model
    flags = []
    if layout.cp > 1:
        algorithm = "ulysses_cp_algo" if model.takes_all_to_all(layout.tp, layout.cp) else "megatron_cp_algo"
        flags.append(f"--context-parallel-size {layout.cp} --context-parallel-algo {algorithm}")
    if model.experts:
        flags.append("--moe-token-dispatcher-type alltoall")
    if "tp" in job.overlap and layout.sp:
        flags.append("--use-ascend-mc2")
    if job.fused_kernels and model.gated:
        flags.append("--use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb")
    return write_flags(training, [*flags, *(f"--{saver}" for saver in job.memory.savers)])


MINDSPEED = Framework(
    "mindspeed",
    _write_settings,
    left_out,
    overlap=("gradients", "weights", "tp"),
    has_savers=True,
    logs_first_step=True,
)
