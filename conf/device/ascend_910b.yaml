# Huawei Ascend 910B3, 64 GB. Figures: as commonly reported for the Atlas 800T A2; other 910B bins differ.
name: ascend_910b
backend: npu
memory_gib: 64.0
peak_tflops: 313
memory_gb_s: 1600
node_link_gb_s: 196
network_gb_s: 25
