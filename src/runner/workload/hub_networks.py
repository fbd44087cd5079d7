"""A Hugging Face model as a network: its class, and the inputs that its tokenizer or image processor would give it."""

import dataclasses
import inspect
from typing import Any

import transformers

from runner.errors import Refused, refusing
from runner.workload.model.reading import read_config
from runner.workload.settings import GridSettings, InputSettings, ModelSettings, NetworkSettings, Span

_LONGEST_BY_DEFAULT = 512


def described(model: ModelSettings, grid: GridSettings) -> tuple[ModelSettings, GridSettings]:
    """The model with its one network, and the grid with a `sequence` axis if that needs one."""
    values = read_config(model)
    with refusing("transformers cannot read this model's config", ValueError, TypeError):
        config = transformers.AutoConfig.for_model(**values)
    kind = _model_class(model.auto_class or (config.architectures or ["AutoModel"])[0], config)
    if config.is_encoder_decoder or kind.main_input_name not in ("input_ids", "pixel_values"):
        raise Refused(f"{kind.__name__} is no plain text or image model, so describe its inputs in model.networks")
    inputs = _text_inputs(kind, config) if kind.main_input_name == "input_ids" else _image_inputs(config)
    # Tokenizers give these also to a model that has no such input.
    ignored = sorted({"token_type_ids"} - inspect.signature(kind.forward).parameters.keys())
    build: dict[str, Any] = {"_target_": f"{__name__}.build", "class_name": kind.__name__, "config": model.config}
    build.update(source=str(file.parent) if (file := model.config_file()) else model.id, revision=model.revision)
    network = NetworkSettings(build, inputs, ignores=ignored, classes=[kind.__name__])
    if "sequence" in network.axes and "sequence" not in grid.axes:
        longest = min(getattr(config, "max_position_embeddings", _LONGEST_BY_DEFAULT), _LONGEST_BY_DEFAULT)
        grid = dataclasses.replace(grid, axes={**grid.axes, "sequence": Span(2, longest, opt=min(128, longest))})
    return dataclasses.replace(model, networks={"main": network}), grid


def _model_class(name: str, config: Any) -> Any:
    kind = getattr(transformers, name, None)
    if (mapping := getattr(kind, "_model_mapping", None)) is not None:
        kind = mapping.get(type(config), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise Refused(f"transformers has no {name} for a {config.model_type} model; model.auto_class names another")
    return kind


def _text_inputs(kind: Any, config: Any) -> list[InputSettings]:
    taken = inspect.signature(kind.forward).parameters
    names = ["input_ids", "attention_mask"]
    if getattr(config, "type_vocab_size", 0) > 1:
        names.append("token_type_ids")
    return [InputSettings(["batch", "sequence"], "int64", name) for name in names if name in taken]


def _image_inputs(config: Any) -> list[InputSettings]:
    # A model that cuts its image into patches has a position for each, so its size is fixed.
    size = getattr(config, "image_size", None) if hasattr(config, "patch_size") else None
    sides = ["height", "width"] if size is None else [size, size] if isinstance(size, int) else list(size)
    return [InputSettings(["batch", getattr(config, "num_channels", 3), *sides], name="pixel_values")]


def build(class_name: str, config: dict[str, Any], source: str | None, revision: str | None) -> Any:
    """With its real weights, or with random ones if there is only a config."""
    kind = getattr(transformers, class_name)
    if source:
        module = kind.from_pretrained(source, revision=revision or "main", **config)
    else:
        module = kind(transformers.AutoConfig.for_model(**config))
    # A key-value cache is no tensor, so no compiled code could return it.
    module.config.use_cache = False
    return module
