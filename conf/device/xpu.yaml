# An Intel GPU.
backend: xpu
