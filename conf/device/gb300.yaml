# NVIDIA GB300 NVL72, 279 GB for each GPU.
# Peaks, memory, bandwidth and link: verda.com/blog/gb300-nvl72-architecture.
# Assumed: an 800 Gb/s network port for each GPU.
name: gb300
backend: cuda
memory_gib: 276.0
peak_tflops: 2500
# Assumed to be the H100's.
sustained_pct: 61
low_precision_tflops: {fp8: 5000, mxfp8: 5000, nvfp4: 15000}
memory_gb_s: 8000
node_link_gb_s: 900
network_gb_s: 100
linked_devices: 72
