# AMD Instinct MI300X.
backend: rocm
arch: gfx942
