"""Replaces what torch reports of the GPU, and sends convolutions to the MIOpen stand-in. The CPU does the arithmetic.

It takes the place of `aten::_convolution`, so it sees what the product's adapter passes on. It imports nothing of the
product and writes its keys itself, so that it checks the product's keys and does not repeat them.
"""

import functools
import os
import time
import types

import stand_in_miopen
import torch

TYPES = {torch.float32: "FP32", torch.float16: "FP16", torch.bfloat16: "BF16"}
libraries = []


def install():
    report_one_gpu()
    keep_tensors_on_the_cpu()
    compute = torch.library.get_kernel("aten::_convolution", "CPU")
    keyset = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

    def convolution(*arguments):
        source, _, _, _, _, dilation, _, _, groups, _, _, enabled, _ = arguments
        if os.environ.get("STAND_IN_SKIPS_ARITHMETIC"):
            # For an empty batch, torch works out the other sizes and computes nothing.
            empty = compute.call_boxed(keyset, source[:0], *arguments[1:])
            output = torch.empty(len(source), *empty.shape[1:], dtype=source.dtype)
        else:
            output = compute.call_boxed(keyset, *arguments)
        if enabled and source.dtype in TYPES and not (groups > 1 and max(dilation) > 1):
            stand_in_miopen.convolve(key_of(output, *arguments[:9]))
        else:
            time.sleep(float(os.environ.get("STAND_IN_WITHOUT_LIBRARY_S", "0.02")))
        return output

    libraries.append(torch.library.Library("aten", "IMPL"))
    libraries[0].impl("_convolution", convolution, "CPU")


def key_of(output, source, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
    dimensions = source.dim() - 2

    def joined(sizes, separator, height=1):
        sizes = list(sizes) * (dimensions // len(sizes))
        return separator.join(map(str, [height, *sizes] if dimensions == 1 else sizes))

    layout = "NCDHW" if dimensions == 3 else "NCHW"
    # torch's rule for oneDNN is also its rule for MIOpen: channels-last if the input or the weights suggest it.
    suggested = torch._C._conv_determine_backend_memory_format(source, weight, torch._C._ConvBackend.Mkldnn)
    if suggested != torch.contiguous_format and os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") == "1":
        layout = "-".join(["NDHWC" if dimensions == 3 else "NHWC"] * 3)
    fields = [source.shape[1], joined(source.shape[2:], "-"), joined(weight.shape[2:], "x")]
    fields += [output.shape[1], joined(output.shape[2:], "-"), source.shape[0]]
    fields += [joined(padding, "x", height=0), joined(stride, "x"), joined(dilation, "x"), 0]
    fields += [layout, TYPES[source.dtype], "B" if transposed else "F"]
    return "-".join(map(str, fields)) + (f"_g{groups}" if groups > 1 else "")


def report_one_gpu():
    gpu = types.SimpleNamespace(name="Radeon stand-in", gcnArchName="gfx1100", multi_processor_count=48)
    major, minor, patch = stand_in_miopen.RELEASE.version
    torch.version.hip = "7.2.0"
    torch.backends.cudnn.version = lambda: major * 10**6 + minor * 1000 + patch
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_properties = lambda device=None: gpu
    torch.cuda.get_device_name = lambda device=None: gpu.name
    torch.cuda.is_current_stream_capturing = lambda: False
    for name in ("set_device", "synchronize", "empty_cache"):
        setattr(torch.cuda, name, lambda *arguments, **keywords: None)


def keep_tensors_on_the_cpu():
    def on_cpu(value):
        is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return torch.device("cpu") if is_gpu else value

    def moved(function):
        @functools.wraps(function)
        def call(*arguments, **keywords):
            return function(*map(on_cpu, arguments), **{name: on_cpu(value) for name, value in keywords.items()})

        return call

    for owner, name in [(torch.Tensor, "to"), (torch, "empty"), (torch, "ones"), (torch, "randn")]:
        setattr(owner, name, moved(getattr(owner, name)))

    # Kernels that are registered for the GPU get those tensors.
    register = torch.library.Library.impl

    def register_for_the_cpu(library, name, function, dispatch_key="", **keywords):
        if (library.ns, name) == ("aten", "convolution"):
            if dispatch_key == "CPU":
                return None
            dispatch_key = dispatch_key.replace("CUDA", "CPU")
        return register(library, name, function, dispatch_key, **keywords)

    torch.library.Library.impl = register_for_the_cpu
