# Megatron-LM with TransformerEngine: bf16, float32 gradients, flash attention and a fused loss. The defaults.
framework: megatron
