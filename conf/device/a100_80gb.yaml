# NVIDIA A100 SXM, 80 GB.
backend: cuda
