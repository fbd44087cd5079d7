# AMD Instinct MI355X, 288 GB.
# Peak: the table in pytorch/torchtitan. FP8, memory, bandwidth and links: awesomeagents.ai and humeconsulting.co.
# Its 4-bit format is MXFP4, not NVFP4. Assumed: a 400 Gb/s network port for each GPU.
name: mi355x
backend: rocm
memory_gib: 288.0
peak_tflops: 2500
# Assumed to be the H100's.
sustained_pct: 61
low_precision_tflops: {fp8: 5000, mxfp8: 5000}
memory_gb_s: 8000
node_link_gb_s: 537
network_gb_s: 50
direct_links: 7
arch: gfx950
