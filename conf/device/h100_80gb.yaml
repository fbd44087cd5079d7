# NVIDIA H100 SXM, 80 GB. Figures: NVIDIA's H100 datasheet, and a DGX H100's 400 Gb/s port for each GPU.
name: h100_80gb
backend: cuda
memory_gib: 79.6
peak_tflops: 989
memory_gb_s: 3350
node_link_gb_s: 450
network_gb_s: 50
