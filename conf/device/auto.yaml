# The accelerator that torch finds, or else the CPU.
backend: auto
