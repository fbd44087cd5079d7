"""Runs in MinerU's processes: writes the sizes of each OCR convolution that reaches torch's kernels to $OCR_SIZES."""

import os
import threading
from pathlib import Path

import torch

thread = threading.local()
compute = torch.library.get_kernel("aten::_convolution", "CPU")


def convolution(*arguments):
    output = compute.call_boxed(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments)
    if getattr(thread, "in_ocr", False):
        (batch, *source), kernel = arguments[0].shape, "x".join(map(str, arguments[1].shape[2:]))
        with Path(os.environ["OCR_SIZES"]).open("a") as sizes:
            print(*source, kernel, *output.shape[1:], batch, sep="-", file=sizes)
    return output


def mark_ocr(inside):
    def hook(module, *_):
        if type(module).__name__ == "BaseModel":
            thread.in_ocr = inside

    return hook


library = torch.library.Library("aten", "IMPL")
library.impl("_convolution", convolution, "CPU")
torch.nn.modules.module.register_module_forward_pre_hook(mark_ocr(True))
torch.nn.modules.module.register_module_forward_hook(mark_ocr(False))
if not torch.version.cuda and not torch.version.hip:
    # PyPI's torchvision cannot load its operators beside a CPU build of torch. MinerU uses none of them.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
