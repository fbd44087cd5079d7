# AMD Instinct MI325X, 256 GB.
# Peak: the table in pytorch/torchtitan. FP8, memory and bandwidth: aiwiki.ai. Its links are the MI300X's.
# Assumed: a 400 Gb/s network port for each GPU.
name: mi325x
backend: rocm
memory_gib: 256.0
peak_tflops: 1307
# Assumed to be the H100's.
sustained_pct: 61
low_precision_tflops: {fp8: 2615}
memory_gb_s: 6000
node_link_gb_s: 448
network_gb_s: 50
direct_links: 7
arch: gfx942
