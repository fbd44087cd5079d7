# NVIDIA B200, 180 GB.
# The maker's peak, bandwidth and link figures, as tabulated in llmbook.apartsin.com, appendix G.1.
# Its memory is from rooflinenotes.dev/accelerators. Assumed: a 400 Gb/s network port for each GPU.
name: b200
backend: cuda
memory_gib: 179.0
peak_tflops: 2250
# Assumed to be the H100's.
sustained_pct: 61
# From the tables in stas00/ml-engineering.
low_precision_tflops: {fp8: 4500, mxfp8: 4500, nvfp4: 9000}
memory_gb_s: 8000
node_link_gb_s: 900
network_gb_s: 50
