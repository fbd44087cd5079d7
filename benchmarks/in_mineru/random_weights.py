"""Runs in MinerU's environment: `random_weights.py FOLDER` saves random weights where MinerU looks for its models.

The layout network is steered towards text blocks, so that OCR runs and the table and formula models are not needed.
"""

import sys
from pathlib import Path

import torch
import yaml
from mineru.model._internal import pytorchocr
from mineru.model._internal.pytorchocr.modeling.architectures import build_model
from mineru.model.layout import pp_doclayout_v2_base as layout
from mineru.model.registry import MINERU_4_MODELS_TORCH, MODEL_COMPLETE_MARKER
from safetensors.torch import save_file
from transformers import PPDocLayoutV2Config, PPDocLayoutV2ForObjectDetection

TEXT_BLOCKS = 12


def reinitialize(module, example):
    """The default weights give an almost constant output, on which no comparison could fail."""
    for parameter in module.parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
    module.eval()
    norms = [part for part in module.modules() if isinstance(part, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    module(example)
    module.eval()


def save_ocr(folder):
    architectures = yaml.safe_load((Path(pytorchocr.__path__[0]) / "utils/resources/arch_config.yaml").read_bytes())
    folder.mkdir(parents=True)
    for name, size in (("ch_PP-OCRv6_tiny_det_infer", (128, 128)), ("ch_PP-OCRv6_small_rec_infer", (48, 320))):
        network = build_model(architectures[name])
        reinitialize(network, torch.randn(2, 3, *size))
        weights = {key: tensor.contiguous() for key, tensor in network.state_dict().items()}
        if "rec" in name:
            # MinerU drops a line that the recogniser is not sure of.
            weights["head.head.weight"] *= 50
        save_file(weights, folder / f"{name}.safetensors")


def save_layout(folder):
    labels = layout.PP_DOCLAYOUT_V2_LABELS
    thresholds = [0.0 if label == "text" else 2.0 for label in labels]
    config = PPDocLayoutV2Config(
        id2label=dict(enumerate(labels)),
        class_thresholds=thresholds,
        class_order=[0] * len(labels),
        num_queries=TEXT_BLOCKS,
    )
    network = PPDocLayoutV2ForObjectDetection(config)
    reinitialize(network, torch.rand(1, 3, 320, 320))
    for name, parameter in network.named_parameters():
        if "class_embed" in name and name.endswith("bias") and len(parameter) == len(labels):
            parameter[labels.index("text")] = 20
        if "bbox" in name and len(parameter) == 4:
            parameter.zero_()
        if "enc_bbox_head" in name and parameter.shape == (4,):
            # Wide, low boxes around the places that the network happens to pick.
            parameter[2:] = torch.tensor([1.5, 0.0])
    network.save_pretrained(folder)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    root = Path(sys.argv[1], MINERU_4_MODELS_TORCH.local_name)
    save_ocr(root / "OCR/paddleocr")
    save_layout(root / "Layout/PP-DocLayoutV2")
    (root / "Layout/PP-DocLayoutV2" / MODEL_COMPLETE_MARKER).touch()
