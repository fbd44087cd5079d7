# NVIDIA B200, 180 GB. Figures: NVIDIA's DGX B200 datasheet, for one of its eight GPUs.
name: b200
backend: cuda
memory_gib: 179.0
peak_tflops: 2250
memory_gb_s: 8000
node_link_gb_s: 900
network_gb_s: 50
