"""The processor, which is always there."""

from runner.backends.backend import Backend, TorchDevice

CPU = Backend("cpu", TorchDevice("cpu"), is_accelerator=False)
