# NVIDIA H100 with 96 GB of HBM2e and a 500 W limit, on which torchtitan's benchmarks ran.
# Peaks and link as the SXM module's; the calibration holds what the power limit costs.
# Assumed: 2.4 TB/s of bandwidth, and a 400 Gb/s network port for each GPU.
name: h100_96gb_hbm2e_500w
backend: cuda
memory_gib: 95.0
peak_tflops: 989
# Assumed to be the H100's.
sustained_pct: 61
low_precision_tflops: {fp8: 1979}
memory_gb_s: 2400
node_link_gb_s: 450
network_gb_s: 50
