# DeepSeek-V3, without its multi-token prediction layer.
config:
  model_type: deepseek_v3
  num_hidden_layers: 61
  first_k_dense_replace: 3
  hidden_size: 7168
  intermediate_size: 18432
  moe_intermediate_size: 2048
  n_routed_experts: 256
  n_shared_experts: 1
  num_experts_per_tok: 8
  num_attention_heads: 128
  num_key_value_heads: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  vocab_size: 129280
  max_position_embeddings: 163840
  rope_scaling: {type: yarn, factor: 40.0, original_max_position_embeddings: 4096, mscale: 1.0, mscale_all_dim: 1.0}
