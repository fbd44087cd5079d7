# NVIDIA A100 SXM, 80 GB. Figures: NVIDIA's A100 datasheet, and a DGX A100's 200 Gb/s port for each GPU.
name: a100_80gb
backend: cuda
memory_gib: 80.0
peak_tflops: 312
memory_gb_s: 2039
node_link_gb_s: 300
network_gb_s: 25
