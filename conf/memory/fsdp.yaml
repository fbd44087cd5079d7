# transformers' Trainer under accelerate's FSDP2. ZeRO-2 is FSDP without resharding, and 0 is DDP or one device.
framework: fsdp
parallelism: []
zero: [3, 2, 0]
recompute: [none, full]
# AdamW's default implementation makes one more copy of what it updates. With 0, the fused one is chosen.
optimizer_step_bytes: 4
# The loss keeps float32 log-probabilities, and its backward pass makes two more such tensors.
logit_bytes: 12
# There is one group of ranks at most, so the collectives' buffers are small.
runtime_gib: 1.5
margin: 0.01
