"""A transformer's `config.json`: from a file, a folder or the hub, with `model.config` over it. Needs no torch."""

import importlib
import json
from pathlib import Path
from typing import Any

from runner.errors import Refused, one_line, refusing
from runner.formats.files import read_text
from runner.process import events
from runner.workload.settings import ModelSettings

_MAX_BYTES = 16 * 2**20


def read_config(model: ModelSettings) -> dict[str, Any]:
    config = {**(_read(model.config_file() or _download(model)) if model.id else {}), **model.config}
    if not isinstance(config.get("model_type"), str):
        raise Refused(f"{model.id or 'model.config'} has no model_type, such as llama")
    return config


def _download(model: ModelSettings) -> Path:
    hub = importlib.import_module("huggingface_hub")
    try:
        path = Path(hub.hf_hub_download(model.id, "config.json", revision=model.revision))
    except Exception as error:
        # The hub's client raises its own types, and those of whichever HTTP library it uses.
        raise Refused(f"model.id: '{model.id}' is no file or folder, and the hub says {one_line(error)}") from error
    events.record(hub_revisions={model.id: path.parent.name})
    return path


def _read(path: Path) -> dict[str, Any]:
    def to_object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | float:
        merged = dict(pairs)
        # JSON has no infinity, so transformers saves one as {"__float__": "Infinity"}.
        if list(merged) == ["__float__"]:
            return float(str(merged["__float__"]))
        if clash := [key for key, value in pairs if merged[key] is not value and merged[key] != value]:
            raise Refused(f"{path} gives '{clash[0]}' twice, with different values")
        return merged

    with refusing(f"{path} is not JSON", ValueError, RecursionError):
        config = json.loads(read_text(path, _MAX_BYTES), object_pairs_hook=to_object)
    if not isinstance(config, dict):
        raise Refused(f"{path} holds no settings")
    return config
