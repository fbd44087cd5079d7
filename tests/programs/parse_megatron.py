"""What Megatron makes of each plan's flags: parse_megatron.py DEVICES CAPABILITY SETTINGS [DEVICES CAPABILITY ...].

Its validation asks for the GPU's generation and for TransformerEngine, so those two are stood in for.
"""

import json
import os
import shlex
import sys
import typing
from pathlib import Path
from types import SimpleNamespace

import torch
import typing_extensions
from packaging.version import Version

# Megatron wants Python 3.12 for this name.
typing.override = typing_extensions.override

from megatron.core import parallel_state, process_groups_config, utils  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec  # noqa: E402
from megatron.core.transformer.dot_product_attention import DotProductAttention  # noqa: E402
from megatron.core.transformer.transformer_block import get_num_layers_to_build  # noqa: E402
from megatron.training import arguments  # noqa: E402

utils.get_te_version = lambda: Version("2.20")
# This warning uses an argument that came with Python 3.12.
process_groups_config.warn_process_group_deprecation = lambda *_, **__: None


def parse(devices, capability, folder):
    torch.cuda.get_device_capability = lambda *_: (int(capability), 0)
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(major=int(capability))
    variable, _, value = Path(folder, "env.sh").read_text().split()[1].partition("=")
    os.environ.update({"WORLD_SIZE": devices, "RANK": "0" if devices == "1" else "1", variable: value})
    sys.argv[1:] = shlex.split(Path(folder, "flags.txt").read_text().replace("\\\n", ""), comments=True)
    parsed = arguments.validate_args(arguments.parse_args())
    # These kernels are TransformerEngine's.
    parsed.apply_rope_fusion = parsed.moe_permute_fusion = False
    config = arguments.core_transformer_config_from_args(parsed)
    chunks = range(config.virtual_pipeline_model_parallel_size or 1)
    parallel_state.set_virtual_pipeline_model_parallel_world_size(config.virtual_pipeline_model_parallel_size)
    layers = []
    for stage in range(config.pipeline_model_parallel_size):
        parallel_state.set_pipeline_model_parallel_rank(stage)
        layers.append(sum(get_num_layers_to_build(config, chunk, stage) for chunk in chunks))
    found = {"dp": parsed.data_parallel_size, "vpp": len(chunks), "stage_layers": layers}
    Path(folder, "parsed.json").write_text(json.dumps(found))
    if devices == "1":
        Path(folder, "model.json").write_text(json.dumps(build(parsed, config)))


def build(parsed, config):
    """The model on the CPU, from Megatron's own layers in place of TransformerEngine's."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
        parallel_state.initialize_model_parallel()
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = torch.cuda.Event = lambda *_, **__: None
    # It has no weights, and only TransformerEngine's takes latent attention's arguments.
    DotProductAttention.__init__ = lambda self, *_, **__: torch.nn.Module.__init__(self)
    config.use_cpu_initialization = True
    config.moe_grouped_gemm = config.gradient_accumulation_fusion = config.persist_layer_norm = False
    model = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization=parsed.normalization),
        parsed.vocab_size,
        parsed.max_position_embeddings,
        share_embeddings_and_output_weights=not parsed.untie_embeddings_and_output_weights,
        position_embedding_type=parsed.position_embedding_type,
        rotary_base=parsed.rotary_base,
        rope_scaling=parsed.use_rope_scaling,
        rope_scaling_factor=parsed.rope_scaling_factor,
    )
    rotary = next(module for module in model.modules() if hasattr(module, "inv_freq"))
    return {
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "epsilon": config.layernorm_epsilon,
        "frequencies": rotary.inv_freq.tolist(),
        "normalises_topk": not config.moe_router_pre_softmax,
        "router_scale": config.moe_router_topk_scaling_factor,
    }


words = sys.argv[1:]
for start in range(0, len(words), 3):
    parse(*words[start : start + 3])
