"""MinerU's OCR networks with random weights: MinerU's own where it is installed, else transformers' equivalents.

transformers' networks have the same convolution problems, so they fill MIOpen's caches just as well. Their weight names
and outputs differ, so a package built from them cannot serve MinerU's modules.
"""

import importlib
import importlib.util
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn

from runner.errors import Refused
from runner.packages.weights import calibrating_norms

# Where MinerU 4 and where earlier releases keep their OCR code.
_PACKAGES = ("model._internal.pytorchocr", "model.utils.pytorchocr")

# For each stage of the backbone: kernel, channels in, channels out, stride, squeeze-excite.
_DETECTOR_BLOCKS = [
    [[3, 32, 32, 1, True], [3, 32, 32, 1, False]],
    [[3, 32, 48, 2, False], [3, 48, 48, 1, True], [3, 48, 48, 1, False]],
    [[3, 48, 64, 2, False], *([3, 64, 64, 1, excite] for excite in (True, False, True, False))],
    [[3, 64, 160, 2, False], [3, 160, 160, 1, True], [3, 160, 160, 1, False]],
]


def detector() -> nn.Module:
    if _mineru_is_installed():
        module = _from_mineru("det")
        # MinerU merges these branches before it runs, which changes the convolutions.
        for part in list(module.modules()):
            if callable(merge_branches := getattr(part, "rep", None)):
                merge_branches()
    else:
        backbone = {
            "model_type": "pp_lcnet_v4",
            "stem_channels": [3, 16, 32],
            "out_indices": [1, 2, 3, 4],
            "block_configs": _DETECTOR_BLOCKS,
        }
        module = _from_transformers(
            "PPOCRV6SmallDetForObjectDetection",
            backbone_config=backbone,
            layer_list_out_channels=[32, 48, 64, 160],
            neck_out_channels=64,
            dilated_kernel_size=5,
        )
    return _reinitialize(module, (2, 3, 128, 128))


def recognizer() -> nn.Module:
    if _mineru_is_installed():
        module = _from_mineru("rec")
    else:
        module = _from_transformers("PPOCRV6SmallRecForTextRecognition")
        vars(module)["accelerator_dtype"] = "float16"
    return _reinitialize(module, (1, 3, 48, 320))


def _mineru_is_installed() -> bool:
    # Python also finds a plain folder called `mineru` in the working directory, but that has no origin.
    spec = importlib.util.find_spec("mineru")
    return spec is not None and spec.origin is not None


def _from_mineru(role: str) -> nn.Module:
    """The network that the installed release names for `role` ("det" or "rec") in its default language."""
    root = Path(importlib.import_module("mineru").__path__[0])
    for package in _PACKAGES:
        folder = root.joinpath(*package.split("."))
        resources = folder / "utils" / "resources"
        if resources.is_dir():
            weights = yaml.safe_load((resources / "models_config.yml").read_bytes())["lang"]["ch"][role]
            architecture = yaml.safe_load((resources / "arch_config.yaml").read_bytes())[Path(weights).stem]
            builder = importlib.import_module(f"mineru.{package}.modeling.architectures")
            module: nn.Module = builder.build_model(architecture)
            # Half precision came during 3.x for both networks, and the detector went back to float32 later.
            knows_half = b"float16" in (folder / "base_ocr_v20.py").read_bytes()
            pinned = any(b'"fp32"' in path.read_bytes() for path in folder.parent.rglob(f"predict_{role}.py"))
            vars(module)["accelerator_dtype"] = "float16" if knows_half and not pinned else "float32"
            return module.eval()
    raise Refused(f"the MinerU in {root} keeps its OCR networks where this release of accel-runner does not look")


def _from_transformers(class_name: str, **config: Any) -> nn.Module:
    transformers = importlib.import_module("transformers")
    if not hasattr(transformers, class_name):
        cause = f"MinerU is not installed, and transformers {transformers.__version__} has no PP-OCRv6"
        raise Refused(f"{cause}: install MinerU, or transformers 5.27 or later")
    network = getattr(transformers, class_name)
    module: nn.Module = network(network.config_class(**config))
    return module.eval()


@torch.no_grad()
def _reinitialize(module: nn.Module, example: tuple[int, ...]) -> nn.Module:
    """Initialise again: the default weights give an almost constant output, on which no comparison could fail."""
    for parameter in module.parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
    with calibrating_norms(module):
        module(torch.randn(example))
    return module
