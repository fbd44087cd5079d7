"""Megatron-LM's flags. MindSpeed takes the same ones, with two differences."""

from functools import partial

from runner.stages.auto_settings.frameworks.framework import Framework, Training
from runner.stages.auto_settings.result import Layout


def write_flags(training: Training, *, all_to_all_flag: str, ring_flag: str, loss_flags: list[str]) -> str:
    layout = training.layout
    flags = [f"--tensor-model-parallel-size {layout.tp}", f"--pipeline-model-parallel-size {layout.pp}"]
    flags += _stage_flags(layout)
    if layout.cp > 1:
        exchange = all_to_all_flag if training.model.takes_all_to_all(layout.tp, layout.cp) else ring_flag
        flags.append(f"--context-parallel-size {layout.cp} {exchange}")
    if training.model.experts:
        flags += [f"--expert-model-parallel-size {layout.ep}", "--moe-token-dispatcher-type alltoall"]
    if layout.sp:
        flags.append("--sequence-parallel")
    if layout.zero == 1:
        flags.append("--use-distributed-optimizer")
    flags.append(f"--micro-batch-size {layout.mbs} --global-batch-size {training.global_batch}")
    flags.append(f"--seq-length {training.seq_len} --bf16")
    if training.flash_attention:
        flags[-1] += " --use-flash-attn"
    flags += loss_flags
    if layout.recompute == "selective":
        flags.append("--recompute-granularity selective")

    counts = [count // layout.vpp for count in layout.recompute_layers]
    comments = []
    if training.recomputes_per_stage and len(set(counts)) > 1:
        for stage, count in enumerate(counts):
            if count:
                comments.append(f"# ranks of stage {stage} add: {' '.join(_recompute_flags(count))}")
    elif any(counts):
        flags += _recompute_flags(max(counts))
    return "\n".join([" \\\n".join(flags), *comments])


def _recompute_flags(count: int) -> list[str]:
    return ["--recompute-granularity full --recompute-method block", f"--recompute-num-layers {count}"]


def _stage_flags(layout: Layout) -> list[str]:
    split = layout.stage_layers
    if len(set(split)) == 1:
        return [f"--num-layers-per-virtual-pipeline-stage {split[0] // layout.vpp}"] if layout.vpp > 1 else []
    if len(set(split[1:-1])) > 1:
        chunks = "|".join(f"t*{count // layout.vpp}" for count in split * layout.vpp)
        return [f"--pipeline-model-parallel-layout 'E{chunks},L'"]
    flags = [f"--decoder-first-pipeline-num-layers {split[0]}", f"--decoder-last-pipeline-num-layers {split[-1]}"]
    if layout.vpp > 1:
        flags.append(f"--num-virtual-stages-per-pipeline-rank {layout.vpp}")
    return flags


MEGATRON = Framework(
    "megatron",
    partial(
        write_flags,
        all_to_all_flag="--cp-comm-type a2a",
        ring_flag="--cp-comm-type p2p",
        loss_flags=["--cross-entropy-loss-fusion"],
    ),
)
MINDSPEED = Framework(
    "mindspeed",
    partial(
        write_flags,
        all_to_all_flag="--context-parallel-algo ulysses_cp_algo",
        ring_flag="--context-parallel-algo megatron_cp_algo",
        loss_flags=[],
    ),
)
