# NVIDIA H200 SXM, 141 GB. Figures: NVIDIA's H200 datasheet, and a DGX H200's 400 Gb/s port for each GPU.
name: h200
backend: cuda
memory_gib: 140.4
peak_tflops: 989
memory_gb_s: 4800
node_link_gb_s: 450
network_gb_s: 50
