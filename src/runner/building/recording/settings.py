"""What a module was set to when the program called it. By the time its package is built, that may have changed.

`generate` chooses other kernels for its decode steps and then sets them back, and a program may end in training mode.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ...packages.guards.reads import digest

_SWITCHES = (bool, str, type(None))
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


class Settings:
    """Its parts' switches, their configs, and which hooks they have. It keeps nothing of the program's alive."""

    def __init__(self, module: nn.Module) -> None:
        holders = _holders(module).items()
        self._switches = {name: _switches_in(holder) for name, holder in holders}
        self._hooks = {name: set(hooks) for name, hooks in _hooks(module).items() if hooks}

    @staticmethod
    def digest(module: nn.Module) -> str:
        """Calls for which it differs get packages of their own. It is quick, and looks into no part."""
        configs = _with_inner_configs("", vars(module).get("config"))
        return digest(repr([module.training, *map(_switches_in, configs.values())]))

    def lost_hook(self, module: nn.Module) -> str | None:
        """The path of a part whose hook the program has removed since."""
        now = _hooks(module)
        return next((name for (name, kind), keys in self._hooks.items() if keys - set(now.get((name, kind), ()))), None)

    @contextmanager
    def applied(self, module: nn.Module) -> Iterator[None]:
        undo = []
        for name, holder in _holders(module).items():
            for key, value in self._switches.get(name, {}).items():
                if type(holder.get(key, ...)) in _SWITCHES and holder[key] != value:
                    undo.append((holder, key, holder[key]))
                    holder[key] = value
        try:
            yield
        finally:
            for holder, key, value in undo:
                holder[key] = value


def _switches_in(holder: dict[str, Any]) -> dict[str, Any]:
    # A later value may fill in what was None, and then the program's next call would get it too.
    return {key: value for key, value in holder.items() if type(value) in (bool, str)}


def _holders(module: nn.Module) -> dict[str, dict[str, Any]]:
    holders = {}
    for name, part in module.named_modules():
        holders[name] = vars(part)
        holders.update(_with_inner_configs(f"{name}/config", vars(part).get("config")))
    return holders


def _with_inner_configs(name: str, config: Any) -> dict[str, dict[str, Any]]:
    if not hasattr(type(config), "sub_configs"):
        return {}
    found = {name: vars(config)}
    for key in type(config).sub_configs:
        found.update(_with_inner_configs(f"{name}.{key}", vars(config).get(key)))
    return found


def _hooks(module: nn.Module) -> dict[tuple[str, str], Any]:
    return {(name, kind): vars(part).get(kind, ()) for name, part in module.named_modules() for kind in _HOOKS}
