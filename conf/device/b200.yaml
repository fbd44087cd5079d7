# NVIDIA B200.
backend: cuda
