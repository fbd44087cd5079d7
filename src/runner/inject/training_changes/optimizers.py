"""An optimizer that updates all weights in a few kernels, in place of several kernels for each weight.

The optimizer itself is never changed, so its settings, hooks, state and checkpoints are those of the plain run. Its
`step` ends in a function such as `torch.optim.adam.adam`, which gets a list of weights, one of gradients, and one for
each kind of state. That function is wrapped. It sees the tensors after all closures, hooks and gradient scalers.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..intercept import patch
from .change import Change, Proposal, Seen, is_on


@dataclass(frozen=True)
class _Update:
    """One of torch's update functions. It has the name of its module in `torch.optim`."""

    name: str
    # Its last lists hold one number for each weight, such as the step count. This is how many such lists it has.
    scalar_lists: int = 1
    devices: tuple[str, ...] = ("cpu",)


_CPU_AND_GPU = ("cpu", "cuda")
_UPDATES = {
    "fused": (
        _Update("adam", devices=_CPU_AND_GPU),
        _Update("adamw", devices=_CPU_AND_GPU),
        _Update("sgd", scalar_lists=0, devices=_CPU_AND_GPU),
        _Update("adagrad"),
    ),
    # Not SGD, whose foreach form overwrites the gradients if it has Nesterov's momentum.
    "foreach": (
        _Update("adadelta"),
        _Update("adamax"),
        _Update("asgd", scalar_lists=3),
        _Update("nadam", scalar_lists=2),
        _Update("radam"),
        _Update("rmsprop"),
        _Update("rprop"),
    ),
}


def _propose_fused(seen: Seen) -> Proposal | str:
    if seen.optimizer.get("fused", True) is not None or seen.device not in _CPU_AND_GPU:
        return "the optimizer has no fused form, or the script has chosen a form"
    return Proposal(0.75 * seen.shares["optimizer"], "fused", "optimizer = ...(..., fused=True)")


def _propose_foreach(seen: Seen) -> Proposal | str:
    # On a GPU it is the default.
    if seen.optimizer != {"foreach": None} or seen.device != "cpu":
        return "it is for an optimizer on a CPU that has no fused form"
    return Proposal(0.3 * seen.shares["optimizer"], "foreach", "optimizer = ...(..., foreach=True)")


def _install(torch: Any, option: str) -> None:
    # It must get torch's own functions, since torch.distributed gives them to TorchScript.
    importlib.import_module("torch.optim._functional")
    for update in _UPDATES[option]:
        _wrap(torch, update, option)


def _wrap(torch: Any, update: _Update, option: str) -> None:
    @patch(importlib.import_module(f"torch.optim.{update.name}"), update.name)
    def update_weights(*lists: Any, original: Any, **settings: Any) -> None:
        is_traced = torch.compiler.is_compiling() or torch.is_grad_enabled()
        if is_traced or not _is_usual_call(lists, settings, option) or not is_on(f"{option}_optimizer"):
            original(*lists, **settings)
            return
        proved = _proved_positions(torch, lists, update)
        others = sorted(set(range(len(lists[0]))).difference(proved))
        if others:
            parts = _select(lists, others)
            original(*parts, **settings)
            # SGD returns a new momentum by putting it into the list.
            for whole, part in zip(lists, parts, strict=True):
                for position, tensor in zip(others, part, strict=False):
                    whole[position] = tensor
        if proved and option == "fused":
            _run_fused(torch, original, _select(lists, proved), settings, update)
        elif proved:
            original(*_select(lists, proved), **{**settings, "foreach": True})


def _is_usual_call(lists: Sequence[Any], settings: dict[str, Any], option: str) -> bool:
    """False also if the script has chosen a form itself."""
    if len(lists) < 3 or any(type(tensors) is not list or len(tensors) not in (0, len(lists[0])) for tensors in lists):
        return False
    if settings.get(option, False) is not None or any(map(settings.get, ("foreach", "capturable", "differentiable"))):
        return False
    # The faster forms refuse or treat differently a setting that is a tensor, or negative.
    return all(value is None or (isinstance(value, int | float) and value >= 0) for value in settings.values())


def _proved_positions(torch: Any, lists: Sequence[list[Any]], update: _Update) -> list[int]:
    first_scalar = len(lists) - update.scalar_lists
    # A list is empty if the settings need no such state.
    shaped = [tensors for tensors in lists[:first_scalar] if tensors]
    plain_types = (torch.Tensor, torch.nn.Parameter)
    positions = []
    addresses = []
    for position, row in enumerate(zip(*shaped, *lists[first_scalar:], strict=False)):
        # This leaves out missing state, sparse gradients, and subclasses such as sharded weights.
        if not all(type(tensor) in plain_types and tensor.layout is torch.strided for tensor in row):
            continue
        addresses += [tensor.data_ptr() for tensor in row]
        weight = row[0]
        # In 16 bits, the two forms round at other places, and small updates are lost in only one of them.
        if weight.dtype not in (torch.float32, torch.float64) or weight.device.type not in update.devices:
            continue
        has_plain_scalars = all(scalar.is_cpu and scalar.dim() == 0 for scalar in row[len(shaped) :])
        if has_plain_scalars and _are_alike(torch, weight, row[1 : len(shaped)]):
            positions.append(position)
    # If a tensor is there twice, as a tied weight may be, the order of the updates matters.
    return positions if len(set(addresses)) == len(addresses) else []


def _are_alike(torch: Any, weight: Any, others: Sequence[Any]) -> bool:
    """A fused kernel reads each tensor's memory from start to end. It looks at no strides, and checks no sizes."""
    kind = (weight.shape, weight.dtype, weight.device)
    if any((tensor.shape, tensor.dtype, tensor.device) != kind for tensor in others):
        return False
    if weight.is_contiguous():
        return all(tensor.is_contiguous() for tensor in others)
    # A new tensor gets the same strides only if they leave no gaps and do not overlap.
    dense = torch.empty_like(weight, device="meta")
    return all(tensor.stride() == dense.stride() for tensor in (weight, *others))


def _select(lists: Sequence[list[Any]], positions: list[int]) -> list[list[Any]]:
    return [[tensors[position] for position in positions] if tensors else [] for tensors in lists]


def _run_fused(
    torch: Any, original: Callable[..., None], lists: list[list[Any]], settings: dict[str, Any], update: _Update
) -> None:
    weights = lists[0]
    # These flags are about the whole group, and the proved weights are real and dense.
    settings = {name: value for name, value in settings.items() if name not in ("has_complex", "has_sparse_grad")}
    if not update.scalar_lists:
        original(*lists, **{**settings, "fused": True})
    else:
        # The kernel wants each step count on its weight's device. It gets copies, so the state stays on the CPU.
        steps = torch.stack(lists[-1]).float()
        devices = {weight.device for weight in weights}
        copies = {device: steps.to(device, non_blocking=True).unbind() for device in devices}
        moved = [copies[weight.device][position] for position, weight in enumerate(weights)]
        original(*lists[:-1], moved, **{**settings, "fused": True})
        torch._foreach_add_(lists[-1], 1)
    # The kernels do not count their writes. Autograd needs that count to notice a weight that has changed too early.
    torch.autograd.graph.increment_version(weights)


_PLACES = (r"optim\.[A-Z]\w*\(|\b(Adam\w*|SGD|RMSprop)\(", r"TrainingArguments\(")
FUSED_OPTIMIZER = Change("fused_optimizer", _propose_fused, _install, _PLACES, is_switchable=True)
FOREACH_OPTIMIZER = Change("foreach_optimizer", _propose_foreach, _install, _PLACES, is_switchable=True)
