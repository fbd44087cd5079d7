# NVIDIA A100 SXM, 80 GB.
# The maker's peak, bandwidth and link figures, as tabulated in llmbook.apartsin.com, appendix G.1.
# Assumed: a 200 Gb/s network port for each GPU.
name: a100_80gb
backend: cuda
memory_gib: 79.25
peak_tflops: 312
memory_gb_s: 2039
node_link_gb_s: 300
network_gb_s: 25
