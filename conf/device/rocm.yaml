# An AMD GPU.
backend: rocm
