# NVIDIA H200 SXM.
backend: cuda
