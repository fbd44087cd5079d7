# A Llama of 4 million parameters, which trains on a CPU.
config:
  model_type: llama
  num_hidden_layers: 4
  hidden_size: 256
  intermediate_size: 688
  num_attention_heads: 8
  num_key_value_heads: 4
  vocab_size: 2048
  max_position_embeddings: 4096
  tie_word_embeddings: false
