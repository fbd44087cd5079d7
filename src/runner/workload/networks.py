"""Building a network from its settings."""

import importlib
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from safetensors.torch import load_file
from torch.utils._pytree import tree_map_only

from runner.backends.registry import BACKENDS
from runner.errors import Refused, one_line, refusing
from runner.formats.files import absolute
from runner.formats.typed import escape_interpolation
from runner.packages.inputs import Inputs, TensorSpec, type_name
from runner.process import events
from runner.workload.settings import NetworkSettings


@dataclass(frozen=True)
class Network:
    name: str
    module: torch.nn.Module
    inputs: Inputs
    device: torch.device

    @property
    def class_name(self) -> str:
        return f"{type(self.module).__module__}.{type(self.module).__qualname__}"


def build_network(name: str, settings: NetworkSettings, backend: str, device: torch.device, seed: int) -> Network:
    """The module in eval mode on `device`, in the type and memory format that it has on `backend`."""
    torch.manual_seed(seed)
    module = _instantiate(name, settings.build)
    _record_hub_revision(module, settings.build.get("revision"))
    if settings.weights:
        _load_weights(module, absolute(settings.weights))
    # A builder sets `accelerator_dtype` where only it can know the type, such as from an installed release.
    dtype: str | None = settings.dtype
    if not dtype and BACKENDS[backend].is_accelerator:
        dtype = getattr(module, "accelerator_dtype", None)
    module.to(device=device, dtype=getattr(torch, dtype) if dtype else None).eval()
    floats = (type_name(tensor.dtype) for tensor in module.parameters() if tensor.is_floating_point())
    input_dtype = dtype or next(floats, "float32")
    channels_last = settings.memory_format == "channels_last"
    if channels_last:
        three_dimensional = any(parameter.dim() == 5 for parameter in module.parameters())
        layout = torch.channels_last_3d if three_dimensional else torch.channels_last
        module.to(memory_format=layout)  # type: ignore[call-overload]
    prefix = _dictionary_prefix(module, [spec.name for spec in settings.inputs])
    specs = [
        TensorSpec(spec.shape, spec.dtype or input_dtype, spec.name and prefix + spec.name) for spec in settings.inputs
    ]
    return Network(name, module, Inputs(specs, channels_last, settings.ignores), device)


def _dictionary_prefix(module: torch.nn.Module, names: list[str | None]) -> str:
    """If `forward` needs one argument and has none of these names, they are the keys of that argument."""
    parameters = inspect.signature(module.forward).parameters
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    needed = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    are_keys = all(name and name.partition(".")[0] not in parameters for name in names)
    return f"{needed[0]}." if are_keys and len(needed) == 1 and not takes_any_keyword else ""


def _instantiate(name: str, build: dict[str, Any]) -> torch.nn.Module:
    where = f"model.networks.{name}.build ({build['_target_']})"
    try:
        # The values are resolved already, and `instantiate` would resolve a `${` in them again.
        module = instantiate(tree_map_only(str, escape_interpolation, build), _convert_="all")
    except InstantiationException as error:
        cause: BaseException = error
        while cause.__cause__ and not isinstance(cause, Refused):
            cause = cause.__cause__
        raise Refused(f"{where}: {cause if isinstance(cause, Refused) else one_line(cause)}") from error
    if not isinstance(module, torch.nn.Module):
        raise Refused(f"{where} gave a {type(module).__name__}, not a torch.nn.Module")
    return module


def _record_hub_revision(module: torch.nn.Module, revision: str | None) -> None:
    """transformers keeps the id that it loaded a model by, and the hub's cache says which commit that was."""
    model_id = getattr(module, "name_or_path", None)
    if isinstance(model_id, str) and model_id and not Path(model_id).exists():
        hub = importlib.import_module("huggingface_hub")
        cached = hub.try_to_load_from_cache(model_id, "config.json", revision=revision)
        if isinstance(cached, str):
            events.record(hub_revisions={model_id: Path(cached).parent.name})


def _load_weights(module: torch.nn.Module, path: Path) -> None:
    # The readers raise many types for a damaged file, and torch names the wrong keys after the first line.
    with refusing(f"cannot load the weights in {path}", Exception):
        is_safetensors = path.suffix == ".safetensors"
        state: Any = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
        module.load_state_dict(state.get("state_dict", state))
