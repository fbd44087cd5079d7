"""An optimizer that updates all weights in a few kernels, in place of several kernels for each weight."""

import functools
import inspect
from typing import Any

from .change import Change, Proposal, Seen

_MIN_SHARE = 0.03


def _propose_fused(seen: Seen) -> Proposal | None:
    if seen.optimizer.get("fused", True) is not None or seen.shares["optimizer"] < _MIN_SHARE:
        return None
    return Proposal(0.75 * seen.shares["optimizer"], "fused", "optimizer = ...(..., fused=True)")


def _propose_foreach(seen: Seen) -> Proposal | None:
    # On a GPU it is the default.
    is_an_option = seen.optimizer == {"foreach": None} and seen.device == "cpu"
    if not is_an_option or seen.shares["optimizer"] < _MIN_SHARE:
        return None
    return Proposal(0.3 * seen.shares["optimizer"], "foreach", "optimizer = ...(..., foreach=True)")


def _install(option: str) -> None:
    import torch

    for kind in torch.optim.Optimizer.__subclasses__():
        for optimizer in (kind, *kind.__subclasses__()):
            if option in inspect.signature(optimizer).parameters and "__init__" in vars(optimizer):
                _turn_on(optimizer, option)


def _turn_on(kind: Any, option: str) -> None:
    start = kind.__init__

    @functools.wraps(start)
    def start_with_option(self: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(start).bind(self, *args, **kwargs).arguments
        has_chosen = given.get("fused") or given.get("foreach") or given.get("differentiable")
        if has_chosen or given.get(option) is not None:
            start(self, *args, **kwargs)
            return
        start(self, *args, **{**kwargs, option: True})
        self.register_state_dict_post_hook(functools.partial(_as_without, option))
        self.register_load_state_dict_pre_hook(functools.partial(_as_with, option))

    kind.__init__ = start_with_option


def _as_without(option: str, optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint is what it would be without the change. A fused optimizer keeps its step counts on the device."""
    groups = [{**group, option: None} for group in saved["param_groups"]]
    state = dict(saved["state"])
    if not optimizer.defaults.get("capturable"):
        state.update({key: {**kept, "step": kept["step"].cpu()} for key, kept in state.items() if "step" in kept})
    return {**saved, "state": state, "param_groups": groups}


def _as_with(option: str, optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
    return {**saved, "param_groups": [{**group, option: True} for group in saved["param_groups"]]}


FUSED_OPTIMIZER = Change("fused_optimizer", _propose_fused, _install)
FOREACH_OPTIMIZER = Change("foreach_optimizer", _propose_foreach, _install)
