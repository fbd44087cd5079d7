# Huawei Ascend 910B, 64 GB.
# Public reports disagree (256 to 320 TFLOP/s on jishuzhan.net and boardor.com), and its bins differ. These figures are
# assumptions for a 910B3 in an eight-NPU server with 200 Gb/s ports: replace them with your own card's.
name: ascend_910b
backend: npu
memory_gib: 64.0
peak_tflops: 313
memory_gb_s: 1600
node_link_gb_s: 196
network_gb_s: 25
