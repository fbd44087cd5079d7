# nanotron: bf16, float32 gradient sums, 1F1B, stages cut by cost, and an unfused loss.
framework: nanotron
parallelism: [tp, sp, pp]
recompute: [none, full]
stage_split: cost
logit_bytes: 10
# The bf16 gradients stay beside their float32 sums.
gradient_bytes: 6
# Measured pipelines ran four to seven times slower in the last tenth of the memory.
margin: 0.1
