"""Megatron-LM with TransformerEngine."""

from runner.stages.auto_settings.frameworks.framework import Files, Framework, Training
from runner.stages.auto_settings.frameworks.megatron_flags import left_out, write_flags

_PRECISION_FLAGS = {
    "fp8": "--fp8-format hybrid --fp8-recipe tensorwise",
    "mxfp8": "--fp8-format e4m3 --fp8-recipe mxfp8",
    "nvfp4": "--fp4-format e2m1 --fp4-recipe nvfp4",
}


def _write_settings(training: Training) -> Files:
    job, layout, model = training.job, training.layout, training.model
    flags = []
    if layout.cp > 1:
        exchange = "a2a" if model.takes_all_to_all(layout.tp, layout.cp) else "p2p"
        flags.append(f"--context-parallel-size {layout.cp} --cp-comm-type {exchange}")
    if model.experts and layout.ep > 1 and layout.ep * layout.expert_tp > job.linked_devices:
        flags.append("--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend deepep")
        flags.append("--moe-router-dtype fp32 --moe-permute-fusion")
    elif model.experts:
        flags.append("--moe-token-dispatcher-type alltoall --moe-permute-fusion")
    if layout.zero == 3:
        flags.append("--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params")
        flags.append("--ckpt-format fsdp_dtensor")
    if "tp" in job.overlap and layout.sp:
        flags.append("--tp-comm-overlap")
    precision = job.auto_settings.precision
    if precision in _PRECISION_FLAGS:
        flags.append(_PRECISION_FLAGS[precision])
        if precision != "nvfp4" and layout.zero >= 1:
            reuse = " --reuse-grad-buf-for-mxfp8-param-ag" if precision == "mxfp8" and layout.zero == 1 else ""
            flags.append(f"--fp8-param-gather{reuse}")
    if job.loss == "fused":
        flags.append("--cross-entropy-loss-fusion")
    if not job.fused_kernels:
        flags.append("--no-rope-fusion")
    return write_flags(training, flags)


MEGATRON = Framework(
    "megatron",
    _write_settings,
    left_out,
    losses=("fused", "plain"),
    precisions=("bf16", "fp16", *_PRECISION_FLAGS),
    overlap=("gradients", "weights", "tp"),
    recomputes_modules=True,
)
