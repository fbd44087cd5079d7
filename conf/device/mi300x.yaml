# AMD Instinct MI300X, 192 GB.
# The maker's peak, bandwidth and link figures, as tabulated in llmbook.apartsin.com, appendix G.1.
# Assumed: a 400 Gb/s network port for each GPU.
name: mi300x
backend: rocm
memory_gib: 192.0
peak_tflops: 1307
# Assumed to be the H100's.
sustained_pct: 61
# From the tables in stas00/ml-engineering.
low_precision_tflops: {fp8: 2600}
memory_gb_s: 5300
node_link_gb_s: 448
network_gb_s: 50
direct_links: 7
arch: gfx942
