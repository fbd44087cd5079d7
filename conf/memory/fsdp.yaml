# accelerate's FSDP2 in bf16, on a transformers model. ZeRO-2 is FSDP without resharding after the forward pass.
framework: fsdp
parallelism: []
zero: [3, 2]
recompute: [none, full]
# AdamW's default implementation makes one more float32 copy of what it updates.
optimizer_step_bytes: 4
# The loss is taken in float32.
logit_bytes: 14
