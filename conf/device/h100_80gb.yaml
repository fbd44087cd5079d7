# NVIDIA H100 SXM, 80 GB.
# The maker's peak, bandwidth and link figures, as tabulated in llmbook.apartsin.com, appendix G.1.
# Assumed: a 400 Gb/s network port for each GPU.
name: h100_80gb
backend: cuda
memory_gib: 79.6
peak_tflops: 989
# The best published training run reaches 58%.
sustained_pct: 61
# From the tables in stas00/ml-engineering.
low_precision_tflops: {fp8: 1979}
memory_gb_s: 3350
node_link_gb_s: 450
network_gb_s: 50
