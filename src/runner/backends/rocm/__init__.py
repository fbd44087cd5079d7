"""AMD GPUs and MIOpen, their convolution library.

The modules that `runner.inject` uses also run inside users' programs. They import only the standard library, torch
and each other, and they use relative imports.
"""
