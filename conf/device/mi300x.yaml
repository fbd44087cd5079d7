# AMD Instinct MI300X. Figures: AMD's MI300X platform datasheet, with a 400 Gb/s port for each GPU assumed.
name: mi300x
backend: rocm
memory_gib: 192.0
peak_tflops: 1307
memory_gb_s: 5300
node_link_gb_s: 448
network_gb_s: 50
arch: gfx942
