# What is assumed of each coefficient without measurements: [value, its uncertainty as a factor, its upper bound].
# `calibrate` starts from these. cost/coefficients.py adds those that depend on the framework.
memory:
  expert_activation_scale: [1.0, 1.3]
  # For the kinds of loss that are not the framework's own.
  plain_logit_bytes: [10.0, 1.3]
  fused_logit_bytes: [4.0, 1.3]
  weight_buffer_scale: [1.0, 2.0]
  activation_slack: [0.1, 2.0]
  collective_slack: [0.03, 3.0]
  state_slack: [0.02, 2.0]
  fixed_slack_gib: [0.5, 2.0]
  # The share of a layer's activations that swapping leaves on the device.
  unswapped_share: [0.15, 2.0, 1.0]
  # With PEFT under FSDP: further copies of its input that a layer keeps.
  sharded_adapter_copies: [0.5, 2.0]
  # Of a table's sharded runs without master weights: the share that accelerate upcast to float32 anyway.
  upcast_share: [0.6, 3.0, 1.0]

time:
  # For what slows everything alike, such as a power limit.
  step_scale: [1.0, 1.5]
  # The share of the peak that very wide matrices reach.
  matmul_efficiency: [0.88, 1.2, 1.0]
  # How often a product waits for memory, for each byte of its input and output.
  operand_passes: [4.0, 2.0]
  # The share of each format's peak that is reached, against the share in 16 bits. It cannot be much higher.
  fp8_efficiency: [0.85, 1.2, 1.1]
  mxfp8_efficiency: [0.8, 1.2, 1.1]
  nvfp4_efficiency: [0.55, 1.3]
  # Grouped products: their efficiency against dense ones, and the rows of an expert that reach half of it.
  expert_efficiency: [0.8, 1.3]
  expert_half_rows: [150.0, 2.0]
  attention_efficiency: [0.5, 1.3, 1.0]
  # How often memory is read or written, for each byte of these tensors.
  activation_passes: [4.0, 1.5]
  unfused_passes: [12.0, 1.5]
  cast_passes: [2.0, 2.0]
  adapter_passes: [12.0, 2.0]
  routing_passes: [8.0, 2.0]
  layer_launch_s: [2.0e-3, 1.4]
  # The further launches that quantise each product's operands.
  cast_launch_share: [0.3, 1.5]
  tp_launch_s: [1.0e-3, 2.0]
  contended_latency_s: [2.0e-6, 10.0]
  expert_launch_scale: [1.5, 1.4]
  node_link_efficiency: [0.7, 1.3, 1.0]
  network_efficiency: [0.7, 1.5, 1.0]
  collective_latency_s: [1.0e-5, 3.0]
  all_to_all_scale: [1.0, 1.5]
  # The share of overlapped traffic that still costs time.
  tp_exposed_share: [0.5, 2.0, 1.0]
  gradient_exposed_share: [0.2, 2.0, 1.0]
  sharded_exposed_share: [0.15, 2.0, 1.0]
  hand_over_s: [2.0e-4, 3.0]
  gradient_sync_scale: [1.0, 1.5]
  optimizer_scale: [1.5, 1.5]
  ring_overhead: [0.2, 1.5]

serving:
  # The share of the memory's bandwidth that reading reaches, and the time to widen one weight.
  dense_read_efficiency: [0.8, 1.2, 1.0]
  expert_read_efficiency: [0.8, 1.2, 1.0]
  cache_read_efficiency: [0.8, 1.2, 1.0]
  unpack_s: [1.5e-13, 1.5]
  # The share of the peak that is reached, and the same for 8 or 4 bits against 16.
  dense_matmul_efficiency: [0.7, 1.2, 1.0]
  expert_matmul_efficiency: [0.5, 1.4, 1.0]
  attention_efficiency: [0.5, 1.3, 1.0]
  low_precision_efficiency: [0.8, 1.2, 1.0]
  link_efficiency: [0.7, 1.3, 1.0]
  activation_passes: [15.0, 1.5]
  routing_skew: [0.6, 1.4]
  expert_imbalance: [0.5, 2.0]
  # What the kernels take however few the tokens are.
  kernel_s: [3.0e-6, 1.3]
  all_reduce_s: [1.2e-5, 1.5]
  # The memory traffic for each logit.
  sampling_bytes: [200.0, 2.0]

# Each serving engine has its own of these.
engine:
  kernel_scale: [1.0, 1.3]
  # On the host: for each kernel outside a CUDA graph, and for each request.
  launch_s: [4.0e-5, 1.6]
  front_end_s: [0.02, 2.0]
  # Requests that end together start together again, and a benchmark's users all start at one moment.
  bunching: [0.7, 1.5]
  wave_share: [0.04, 3.0]
