# NVIDIA H200 SXM, 141 GB.
# The maker's peak, bandwidth and link figures, as tabulated in llmbook.apartsin.com, appendix G.1.
# Assumed: a 400 Gb/s network port for each GPU.
name: h200
backend: cuda
memory_gib: 140.4
peak_tflops: 989
# Assumed to be the H100's.
sustained_pct: 61
# From the tables in stas00/ml-engineering.
low_precision_tflops: {fp8: 1979}
memory_gb_s: 4800
node_link_gb_s: 450
network_gb_s: 50
