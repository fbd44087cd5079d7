# NVIDIA B300, 270 GB.
# Peaks, memory, bandwidth and link: verda.com/blog/gb300-nvl72-architecture.
# Assumed: an 800 Gb/s network port for each GPU.
name: b300
backend: cuda
memory_gib: 267.0
peak_tflops: 2250
# Assumed to be the H100's.
sustained_pct: 61
low_precision_tflops: {fp8: 4500, mxfp8: 4500, nvfp4: 14000}
memory_gb_s: 7700
node_link_gb_s: 900
network_gb_s: 100
