# The processor.
backend: cpu
