"""Trial calls of a module: what it reads, and whether it does anything that a package would leave out."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from ..backends.fingerprint import portable
from ..errors import CannotPackage, one_line
from ..packages import kv_cache, outputs, weights
from ..packages.call import Arguments, Parameters, variant_of
from ..packages.forwards import unwrapped
from ..packages.guards.reads import name_of
from ..packages.guards.tracing.read_log import ReadLog
from ..packages.guards.tracing.tracer import Tracer, TrialCall
from ..packages.inputs import Domain
from ..packages.manifest import Manifest, class_name, library_version, machine_fingerprint
from ..packages.outputs import View, find_views
from ..packages.remembered import Remembered
from ..runtime.code import Literals
from .target import Target


class Behaviour:
    """Raises `CannotPackage` if no package can stand for the module. The module is left as it was."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.log = ReadLog(target.module, target.entry)
        # A call may get its cache from outside, and then no read leads to the code that updates it.
        for library, name in kv_cache.classes() if target.variants else ():
            self.log.read(self.log.read(target.module, "import", library), "attribute", name)
        self._parameters = Parameters(unwrapped(type(target.module).forward), has_self=True)
        # The digests of the tensors that a call makes from Python values.
        self.literals: set[str] = set()
        self.output_count = 0
        # Why only a capture of the module's own call can stand for it, if that is so.
        self.foreign: str | None = None
        # Those of the last trial call, and those that the package makes.
        self._last_views: list[View] = []
        self._views: list[View] = []
        first = target.real_inputs[0] if target.real_inputs else target.example(target.typical_shape)
        self.remembered: list[Remembered] = []
        try:
            typical = self._try_arguments(target.arguments(first))
        except CannotPackage:
            raise
        except Exception as error:
            raise CannotPackage(f"it fails on its own inputs ({one_line(error)})") from error
        self.state = typical.state
        self.reads_values = typical.reads_values
        self.writes_input = bool(typical.written_inputs)
        self._call_digest = self._parameters.flatten(*target.arguments(first)).digest
        if self.writes_input and (not target.origin.may_change_tensors or len(first) > 1):
            raise CannotPackage("it writes into its arguments")
        for position in self.state:
            read = self.log.reads[position]
            is_modules_own = read.step == "attribute" and isinstance(self.log.values[read.owner], nn.Module)
            if not is_modules_own or (position in typical.carried and not target.origin.may_change_tensors):
                raise self._refusal(f"it changes its own state: each call updates {name_of(self.log.reads, position)}")
        self.remembered = typical.remembered
        # A call that stores a size changes nothing if the call before it had the same size.
        for shape in (target.shape_beside(target.shape_of(first)), *target.shapes[1:2]):
            with suppress(_EagerFails):
                found = self._try_other_call(target.example(shape), finds_remembered=True).remembered
                self.remembered += [one for one in found if one not in self.remembered]
        for remembered in self.remembered:
            self.log.leave_unguarded(remembered)
        if self.remembered:
            self._refuse_other_code_for_remembered_size(first)
        # The user's code that runs at the traced sizes, and so is in the graph. Other values may take other branches.
        self._paths = []
        for tensors in mask_variants(target.example(target.traced_shape())):
            with suppress(_EagerFails):
                self._paths.append(self._try_other_call(tensors).path)
                # At the traced sizes no dimension is 1 by chance, so each has a stride of its own.
                self._views = self._last_views
        if target.gradients:
            self._refuse_other_code_with_gradients()
        names = [spec.name for spec in target.inputs.tensors]
        calls = filter(self._runs_same_code, target.variants)
        # By their names, with an example of each.
        self.variants = {variant_of(self._parameters.flatten(*call), names): call for call in calls}

    def _refuse_other_code_for_remembered_size(self, tensors: Sequence[torch.Tensor]) -> None:
        """The graph is traced for a new size. With the remembered one, the module may only skip a part of that."""
        target = self._target
        with self.forgetting(), Tracer(self.log, target.device) as call:
            call(target.call, tensors)
            for_new_size = set(call.result.path)
            call.result.path.clear()
            call(target.call, tensors)
        if call.result.problem or not call.result.path <= for_new_size or not target.origin.can_stay_eager:
            raise CannotPackage(f"it changes its own state: each new size sets {self.remembered[0].key}")

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """A call in this block finds another size than the remembered one, and no tensors."""
        with ExitStack() as undo:
            for position, key, names in self.remembered:
                owner = self.log.values[position]
                for name in (key, *names):
                    undo.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, () if name == key else None)
            yield

    def _refuse_other_code_with_gradients(self) -> None:
        """The graph is traced without them."""
        example = self._target.example(self._target.traced_shape())
        with torch.enable_grad():
            if self.why_other_code_runs([tensor.requires_grad_(tensor.is_floating_point()) for tensor in example]):
                raise CannotPackage("it does other things with gradients on than without (use torch.inference_mode())")

    def _runs_same_code(self, call: Arguments) -> bool:
        try:
            result = self._try_arguments(call)
        except Exception:  # noqa: BLE001 - the module need not take a variant, and such calls stay eager
            return False
        return result.path in self._paths and not result.carried

    def _try_arguments(self, arguments: Arguments) -> TrialCall:
        target = self._target
        copies = {path: tensor.clone() for path, tensor in self._parameters.flatten(*arguments).tensors.items()}
        args, kwargs = self._parameters.replace_tensors(*arguments, copies)
        before = self._parameters.flatten(args, kwargs)
        with (
            target.autocasting(),
            target.checking_indices(),
            self.forgetting(),
            Tracer(self.log, target.device, list(copies.values())) as call,
            Literals() as literals,
        ):
            output = outputs.Result(call(target.eager, *args, **kwargs), before.cache)
        if call.result.problem:
            raise self._refusal(call.result.problem)
        self.foreign = self.foreign or call.result.foreign
        after = self._parameters.flatten(args, kwargs)
        if after.opaque and not before.opaque:
            raise CannotPackage(f"it leaves {after.opaque} in its arguments")
        replaced = [path for path, tensor in before.tensors.items() if after.tensors.get(path) is not tensor]
        if after.constants != before.constants or not all(map(kv_cache.is_cache_tensor, replaced)):
            raise CannotPackage("it writes into its arguments")
        try:
            self.output_count = len(outputs.flatten(output))
            if not call.result.carried and not call.result.written_inputs:
                read = {at: value for at, value in enumerate(self.log.values) if issubclass(type(value), torch.Tensor)}
                self._last_views = find_views(outputs.without_cache(output), copies, read)
        except TypeError as error:
            raise CannotPackage(str(error).replace("the output", "its output", 1)) from error
        if not self.output_count:
            raise CannotPackage("it returns no tensor")
        self.literals.update(literals.by_digest)
        return call.result

    def _try_other_call(self, tensors: Sequence[torch.Tensor], *, finds_remembered: bool = False) -> TrialCall:
        try:
            result = self._try_arguments(self._target.arguments(tensors))
        except CannotPackage:
            raise
        except Exception as error:
            raise _EagerFails(one_line(error)) from error
        remembers_more = not finds_remembered and result.remembered != self.remembered
        writes_more = result.written_inputs and not self.writes_input
        if remembers_more or writes_more or result.state.keys() - self.state.keys():
            raise CannotPackage("it changes its own state, or its arguments, at some sizes")
        return result

    def why_other_code_runs(self, tensors: Sequence[torch.Tensor]) -> str | None:
        """For sizes that break an assumption of the trace. Equal results on a sample would not show equal code."""
        try:
            path = self._try_other_call(tensors).path
        except (CannotPackage, _EagerFails) as cause:
            return str(cause)
        return None if path in self._paths else "the module's code takes another branch for this shape"

    def _refusal(self, problem: str) -> CannotPackage:
        is_training = self._target.module.training and ("random" in problem or "updates" in problem)
        return CannotPackage(f"{problem} (it is in training mode; call eval())" if is_training else problem)

    def state_slots(self) -> list[tuple[dict[str, Any], str]]:
        """The dictionary and the key of each tensor that a call changes."""
        reads = [self.log.reads[position] for position in self.state]
        return [weights.tensor_slots(self.log.values[read.owner])[read.key] for read in reads]

    def manifest(self) -> Manifest:
        """A verdict that the module stays eager. A build adds the rest."""
        target = self._target
        installed = sorted(self.log.libraries - {"__main__", *sys.stdlib_module_names} | {"torch"})
        versions = {name: library_version(name) for name in installed}
        return Manifest(
            network=target.name,
            class_name=class_name(target.module),
            signature=weights.signature(target.module),
            fingerprint=portable(machine_fingerprint(target.device)),
            inputs=target.inputs,
            domain=Domain(target.ranges),
            call_digest=self._call_digest,
            # This list grows with later trial calls, until the manifest is written.
            reads=self.log.reads,
            state=list(self.state.items()),
            writes_input=self.writes_input,
            remembered=self.remembered,
            views=self._views,
            variants=list(self.variants) if target.variants else [""],
            autocast=target.autocast,
            gradients=target.gradients,
            allowed_precision=target.allowed_precision,
            shares_weights=target.shares_weights,
            libraries={name: version for name, version in versions.items() if version},
            origin=target.origin.name,
            **target.manifest_fields,
        )


class _EagerFails(Exception):
    """The module need not take every input that we make up."""


def mask_variants(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """The inputs, also with the end of each mask set to 0 and to 1. Libraries skip a mask that hides nothing."""
    is_mask = [
        not tensor.is_floating_point() and tensor.dim() > 1 and math.prod(tensor.shape) > 1 and _is_binary(tensor)
        for tensor in tensors
    ]
    found = [tensors]
    for value in (0, 1) if any(is_mask) else ():
        changed = [tensor.clone() for tensor in tensors]
        for tensor in (tensor for tensor, chosen in zip(changed, is_mask, strict=True) if chosen):
            tensor[-1, ..., (tensor.shape[-1] + 1) // 2 :] = value
        if not all(map(torch.equal, changed, tensors)):
            found.append(changed)
    return found


def _is_binary(tensor: torch.Tensor) -> bool:
    """Whole numbers that are all 0 may be indices into a table of one row."""
    return tensor.dtype == torch.bool or (int(tensor.min()) >= 0 and int(tensor.max()) == 1)
