"""The flags of Megatron-LM with TransformerEngine, and of MindSpeed, which is Megatron on Ascend."""

import itertools
import math

from runner.stages.auto_settings.layouts import chunk_sizes
from runner.stages.auto_settings.result import Layout
from runner.stages.auto_settings.writers.writer import Training, Written
from runner.workload.model.architecture import Architecture, Details

_PRECISION_FLAGS = {
    "fp8": "--fp8-format hybrid --fp8-recipe tensorwise",
    "mxfp8": "--fp8-format e4m3 --fp8-recipe mxfp8",
    "nvfp4": "--fp4-format e2m1 --fp4-recipe nvfp4",
}


def _write_flags(training: Training, own_flags: list[str]) -> Written:
    """Adds the flags that Megatron-LM and MindSpeed share."""
    job, layout = training.job, training.layout
    flags = [*_layout_flags(training), *own_flags]
    if layout.recompute == "selective":
        flags.append("--recompute-granularity selective")
    if layout.recomputed_modules:
        flags.append(f"--recompute-modules {' '.join(layout.recomputed_modules)}")

    counts = [math.ceil(count / layout.vpp) for count in layout.recompute_layers]
    comments = []
    if job.memory.recompute_count == "per_stage" and len(set(counts)) > 1:
        for stage, count in enumerate(counts):
            if count:
                comments.append(f"# ranks of stage {stage} add: {' '.join(_recompute_flags(count))}")
    elif any(counts):
        flags += _recompute_flags(max(counts))
    flags += _model_flags(training.model, layout.seq_len) + _detail_flags(training.model, training.details)

    # With one connection, the overlapped collectives start in the order of the code. FSDP needs several.
    variable = f"export CUDA_DEVICE_MAX_CONNECTIONS={1 if layout.tp * layout.cp > 1 and layout.zero < 3 else 32}"
    text = "\n".join([" \\\n".join(flags), *comments, f"# before the launch: {variable}"])
    return Written({"flags.txt": text, "env.sh": variable}, _left_out(training))


def _layout_flags(training: Training) -> list[str]:
    job, layout = training.job, training.layout
    flags = [f"--tensor-model-parallel-size {layout.tp}", f"--pipeline-model-parallel-size {layout.pp}"]
    flags += _stage_flags(layout)
    if training.model.experts:
        flags.append(f"--expert-model-parallel-size {layout.ep} --expert-tensor-parallel-size {layout.expert_tp}")
        flags.append("--moe-grouped-gemm")
    if layout.sp:
        flags.append("--sequence-parallel")
    if layout.zero >= 1:
        flags.append("--use-distributed-optimizer")
    if "gradients" in job.overlap:
        # Megatron overlaps the weights only beside the gradients.
        both = "weights" in job.overlap and layout.zero >= 1
        flags.append("--overlap-grad-reduce --overlap-param-gather" if both else "--overlap-grad-reduce")
    flags.append(f"--micro-batch-size {layout.mbs} --global-batch-size {job.auto_settings.global_batch}")
    flags.append(f"--seq-length {layout.seq_len} --{'fp16' if job.auto_settings.precision == 'fp16' else 'bf16'}")
    if job.memory.flash_attention:
        flags[-1] += " --use-flash-attn"
    if not job.memory.master_weights:
        flags.append("--use-precision-aware-optimizer --main-grads-dtype bf16")
        flags.append("--exp-avg-dtype bf16 --exp-avg-sq-dtype bf16")
    if (job.memory.gradient_bytes <= 2 or not job.memory.master_weights) and job.auto_settings.precision != "fp16":
        flags.append("--grad-reduce-in-bf16")
    return flags


def _recompute_flags(count: int) -> list[str]:
    return ["--recompute-granularity full --recompute-method block", f"--recompute-num-layers {count}"]


def _stage_flags(layout: Layout) -> list[str]:
    split = layout.stage_layers
    if len(set(split[1:-1])) > 1 or any(count % layout.vpp for count in split):
        return [f"--pipeline-model-parallel-layout '{_pipeline_layout(chunk_sizes(split, layout.vpp))}'"]
    if len(set(split)) == 1:
        return [f"--num-layers-per-virtual-pipeline-stage {split[0] // layout.vpp}"] if layout.vpp > 1 else []
    flags = [f"--decoder-first-pipeline-num-layers {split[0]}", f"--decoder-last-pipeline-num-layers {split[-1]}"]
    if layout.vpp > 1:
        flags.append(f"--num-virtual-stages-per-pipeline-rank {layout.vpp}")
    return flags


def _pipeline_layout(sizes: list[int]) -> str:
    """E is the embedding, t a layer and L the loss. Equal chunks in a row are written once, with their count."""
    first, *middle, last = (f"t*{size}" if size else "" for size in sizes)
    repeats = [(chunk, len(list(equal))) for chunk, equal in itertools.groupby(middle)]
    between = "".join(f"({chunk}|)*{count}" if count > 1 else f"{chunk}|" for chunk, count in repeats)
    return f"E{first}|{between}{last}L"


def _model_flags(model: Architecture, seq_len: int) -> list[str]:
    ffn = model.ffn or model.expert_ffn
    flags = [f"--num-layers {model.layers} --hidden-size {model.hidden} --ffn-hidden-size {ffn}"]
    flags.append(f"--num-attention-heads {model.heads} --max-position-embeddings {seq_len}")
    if model.kv_lora_rank:
        flags.append(f"--multi-latent-attention --kv-lora-rank {model.kv_lora_rank}")
        flags[-1] += f" --q-lora-rank {model.q_lora_rank}" if model.q_lora_rank else ""
        flags.append(
            f"--qk-head-dim {model.head_dim} --qk-pos-emb-head-dim {model.rope_head_dim} --v-head-dim {model.v_dim}"
        )
    elif model.kv_heads < model.heads:
        flags.append(f"--kv-channels {model.head_dim} --group-query-attention --num-query-groups {model.kv_heads}")
    else:
        flags.append(f"--kv-channels {model.head_dim}")
    flags.append(f"--vocab-size {model.vocab}" + ("" if model.tied else " --untie-embeddings-and-output-weights"))
    flags.append("--attention-dropout 0 --hidden-dropout 0")
    if model.window_layers and model.window < seq_len:
        flags.append(f"--window-size {model.window - 1},0")
        if model.window_layers < model.layers:
            flags[-1] += f" --window-attn-skip-freq {round(model.layers / (model.layers - model.window_layers))}"
    if model.experts:
        flags.append(
            f"--num-experts {model.experts} --moe-router-topk {model.topk} --moe-ffn-hidden-size {model.expert_ffn}"
        )
        if model.shared_expert_ffn:
            flags.append(f"--moe-shared-expert-intermediate-size {model.shared_expert_ffn}")
        if dense := model.layers_without_experts:
            routed = model.layers - dense
            pattern = round(model.layers / routed) if model.interleaved else f"'([0]*{dense}+[1]*{routed})'"
            flags.append(f"--moe-layer-freq {pattern}")
    return flags


def _detail_flags(model: Architecture, details: Details) -> list[str]:
    flags = []
    if model.gated:
        flags.append(f"--swiglu --normalization RMSNorm --norm-epsilon {details.norm_epsilon:g}")
        flags.append(f"--position-embedding-type rope --rotary-base {details.rope_theta:.0f}")
        if not details.has_all_biases:
            flags.append("--disable-bias-linear --add-qkv-bias" if details.qkv_bias else "--disable-bias-linear")
    if details.qk_norm:
        flags.append("--qk-layernorm")
    if _has_yarn(model, details):
        rope = details.rope
        flags.append(f"--rope-type yarn --rotary-scaling-factor {rope.get('factor', 1)}")
        flags.append(f"--mscale {rope.get('mscale', 1)} --mscale-all-dim {rope.get('mscale_all_dim', 0)}")
    elif model.kv_lora_rank:
        flags.append("--rope-type rope")
    elif details.has_llama3_scaling:
        flags.append(f"--use-rope-scaling --rope-scaling-factor {details.rope.get('factor', 8)}")
    if router := details.grouped_router:
        flags.append("--moe-router-score-function sigmoid --moe-router-enable-expert-bias")
        flags.append(f"--moe-router-num-groups {router['n_group']:g} --moe-router-group-topk {router['topk_group']:g}")
        flags.append(f"--moe-router-topk-scaling-factor {router['routed_scaling_factor']:g}")
    elif model.experts and (model.topk == 1 or not details.normalises_topk):
        flags.append("--moe-router-pre-softmax")
    return flags


def _has_yarn(model: Architecture, details: Details) -> bool:
    """Megatron has it for latent attention, with DeepSeek's frequencies."""
    usual = {"original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
    is_usual = all(details.rope.get(name, value) == value for name, value in usual.items())
    return bool(model.kv_lora_rank) and details.rope_type == "yarn" and is_usual


def _left_out(training: Training) -> dict[str, bool]:
    model, details = training.model, training.details
    if not details.is_known:
        return details.beyond_llama()
    has_scaling = _has_yarn(model, details) or (details.has_llama3_scaling and not model.kv_lora_rank)
    normalises_topk = model.topk > 1 and bool(details.grouped_router or details.normalises_topk)
    return {
        f"the activation {details.activation}": details.activation != "silu",
        f"the rotary scaling {details.rope_type}": details.rope_type != "default" and not has_scaling,
        "biases on only some linear layers": (details.output_bias or details.mlp_bias) and not details.has_all_biases,
        "the router's norm_topk_prob": bool(model.experts) and normalises_topk != details.normalises_topk,
        "the order of the dense layers": model.interleaved,
        "the task's head": bool(model.task_outputs),
    }


def write_for_megatron(training: Training) -> Written:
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
    return _write_flags(training, flags)


def write_for_mindspeed(training: Training) -> Written:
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
    return _write_flags(training, [*flags, *(f"--{saver}" for saver in job.memory.savers)])
