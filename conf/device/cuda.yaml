# An NVIDIA GPU.
backend: cuda
