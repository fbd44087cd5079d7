"""nanotron's config."""

import yaml

from runner.stages.auto_settings.writers.writer import Training, Written


def write(training: Training) -> Written:
    layout, model, details = training.layout, training.model, training.details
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
            "sequence_length": layout.seq_len,
        },
        "model": {
            "dtype": training.half_type,
            "model_config": {
                "num_hidden_layers": model.layers,
                "hidden_size": model.hidden,
                "intermediate_size": model.ffn,
                "num_attention_heads": model.heads,
                "num_key_value_heads": model.kv_heads,
                "vocab_size": model.vocab,
                "max_position_embeddings": layout.seq_len,
                "tie_word_embeddings": model.tied,
                "rope_theta": details.rope_theta,
                "rms_norm_eps": details.norm_epsilon,
            },
        },
    }
    left_out = details.beyond_llama() | {
        f"the rotary scaling {details.rope_type}": details.rope_type != "default",
        f"the head size of {model.head_dim}": model.head_dim * model.heads != model.hidden,
        "the sliding window": bool(model.window_layers) and model.window < layout.seq_len,
        "the task's head": bool(model.task_outputs),
    }
    return Written({"nanotron.yaml": yaml.safe_dump(config, sort_keys=False).strip()}, left_out)
