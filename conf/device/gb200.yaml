# NVIDIA GB200 NVL72, 186 GB for each GPU.
# Peak: the table in pytorch/torchtitan. Bandwidth and link: verda.com/blog/gb300-nvl72-architecture.
# Assumed: FP8 and FP4 at two and four times the peak, as on the B200, and a 400 Gb/s network port for each GPU.
name: gb200
backend: cuda
memory_gib: 184.0
peak_tflops: 2500
# Assumed to be the H100's.
sustained_pct: 61
low_precision_tflops: {fp8: 5000, mxfp8: 5000, nvfp4: 10000}
memory_gb_s: 8000
node_link_gb_s: 900
network_gb_s: 50
linked_devices: 72
