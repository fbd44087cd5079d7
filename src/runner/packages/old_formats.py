"""Packages of earlier manifest formats. Before one serves, a trial call shows whether it passes today's checks.

The manifests of formats 1 and 2 name only some of what the forward pass reads, and their code checks no values. The
trial finds the other reads and any side effect, and shows whether checks on the inputs can make the code safe.
"""

import ast
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ..backends import fingerprint
from ..errors import CacheMismatch
from .call import FallBack, FlatCall
from .engines import operators
from .engines.registry import DEFAULT_ENGINE, engine_named
from .forwards import OperatorMode
from .guards.reads import Guard, Read, digest, same_as
from .guards.tracing.read_log import ReadLog
from .guards.tracing.tracer import Tracer, TrialCall
from .kv_cache import MASK
from .outputs import View, find_views, storage_of, without_cache

if TYPE_CHECKING:
    from .manifest import Manifest

_CONSTANTS = "constants.pt"
_STEP = re.compile(r"'s variable (?P<variable>\w+)|\[(?P<item>[^\]]*)\]|\.?(?P<attribute>[^.\['\s]+)")


def migrated(old: dict[str, Any]) -> dict[str, Any]:
    """A manifest's data in today's format. A second engine for large calls is no longer used."""
    reads = _Reads()
    engine = old.get("engine", DEFAULT_ENGINE)
    facts = old["fingerprint"]
    is_program = old.get("from_program", False)
    bindings = {constant: reads.add(name, text) for constant, (name, text) in old["bindings"].items()}
    for first, *others in old["tied"]:
        position = reads.add(first, None)
        for name in others:
            if reads.add(name, None) > position:
                reads.add(name, same_as(position))
    for path, text in old.get("attributes", {}).items():
        reads.add_attribute(path, text)
    return {
        **old,
        "engine": engine,
        "fingerprint": facts if engine_named(engine).is_native else fingerprint.portable(facts),
        "inputs": {**old["inputs"], "any_strides": is_program},
        "call_digest": FlatCall(constants=old.get("constants", {})).digest,
        "origin": "program" if is_program else "job",
        "speedups": old.get("contest", {}),
        "large_from": None if old.get("large_engine") else old.get("large_from"),
        "bindings": bindings,
        "infinite": list(bindings),
        "state": [(reads.add(name, None), in_place) for name, in_place in old.get("state", {}).items()],
        "reads": reads.reads,
        "has_other_calls": old.get("has_other_forms", False),
    }


class OldPackage:
    """The checks that a loaded package of an earlier format needs besides the usual ones.

    It makes the trial call, and raises `CacheMismatch` unless that passes.
    """

    def __init__(
        self,
        manifest: "Manifest",
        module: nn.Module,
        device: torch.device,
        values: list[Any],
        inputs: dict[str, torch.Tensor],
        eager: Callable[..., Any],
    ) -> None:
        copies = {path: tensor.clone() for path, tensor in inputs.items()}
        log = ReadLog(module)
        is_onnx = engine_named(str(manifest.engine)).graph == "onnx"
        checks = InputChecks(list(copies.values()), list(copies), is_onnx=is_onnx)
        # Without inference mode, operators have the names that the checks know.
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            Tracer(log, device) as call,
            checks if manifest.is_old else nullcontext(),
        ):
            output = call(eager, list(copies.values()))
        problem = call.result.problem or _why_never_checked(call.result, manifest.stored_format)
        if len(call.result.state) != len(manifest.state):
            problem = problem or "it changes its own tensors"
        if checks.unsafe_operator:
            problem = problem or f"its code does not check the values that reach {checks.unsafe_operator}"
        if problem:
            raise CacheMismatch(f"is of an earlier release, and must be warmed again: {problem}")
        # The outputs that are views, which its manifest lacks.
        self.views: list[View] = []
        if not manifest.state and not manifest.writes_input:
            weights = {position: values[position] for position in manifest.bindings.values()}
            self.views = find_views(without_cache(output), copies, weights)
        self._guard = Guard(log.reads) if manifest.is_old else None
        self._input_checks = checks if manifest.is_old else None

    def difference(self, module: nn.Module) -> str | None:
        return self._guard.difference(module) if self._guard else None

    def check_inputs(self, tensors: Sequence[torch.Tensor]) -> None:
        if self._input_checks:
            self._input_checks.check(tensors)


def _why_never_checked(call: TrialCall, stored_format: int) -> str | None:
    """What the trial call did that the package's own release did not look at."""
    if call.remembered:
        return f"it sets {call.remembered[0].key} from its inputs"
    if call.assigned:
        return f"it sets {min(call.assigned)}, perhaps from its inputs"
    if stored_format < 3:
        return None
    # A package serves only the Python that has built it.
    if sys.version_info >= (3, 13):
        return "on this Python, not all that it reads was found"
    torch_folder = str(Path(torch.__file__).parent)
    for file, origin in call.files.items():
        was_skipped = file.startswith(torch_folder) and not file.startswith(f"{torch_folder}/")
        was_trusted = origin == "user" and ("site-packages" in file or "dist-packages" in file)
        if was_skipped or was_trusted:
            return f"the code in {Path(file).name} was not checked"
    return None


class _Reads:
    def __init__(self) -> None:
        self.reads = [Read(0, "", "", None)]
        self._positions: dict[tuple[int, str, str], int] = {}

    def add(self, path: str, expected: str | None, last_step: str | None = None) -> int:
        steps = []
        for match in _STEP.finditer(path):
            step = str(match.lastgroup)
            key = match[step]
            if step == "variable":
                steps.append(("unwrapped", ""))
            steps.append((step, repr(key) if step == "item" and not key.isdigit() else key))
        if last_step:
            steps.append((last_step, ""))
        position = 0
        for step, key in steps:
            if (position, step, key) not in self._positions:
                self._positions[position, step, key] = len(self.reads)
                self.reads.append(Read(position, step, key, None))
            position = self._positions[position, step, key]
        if expected:
            self.reads[position] = self.reads[position]._replace(digest=expected)
        return position

    def add_attribute(self, path: str, text: str) -> None:
        """The texts of objects are type names, and are left out. So are the keys of hooks, which were not stored."""
        if path.endswith("layers") or "_hooks[" in path:
            return
        if code := re.fullmatch(r"the function \S+ \x00(\w+)", text):
            self.add(path, f"code {code[1]}")
        elif checksum := re.search(r" with checksum (\w+)$", text):
            self.add(path, digest(repr(checksum[1])), "values")
        elif shortened := re.search(r"\.\.\. \((\w{12})\)$", text):
            self.add(path, shortened[1])
        elif _is_literal(text):
            self.add(path, digest(text))


def _is_literal(text: str) -> bool:
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text in ("inf", "-inf") or text.startswith("torch.")
    return True


def stored_constants(folder: Path, device: torch.device) -> dict[str, torch.Tensor]:
    if not (folder / _CONSTANTS).exists():
        return {}
    stored = torch.load(folder / _CONSTANTS, map_location="cpu", weights_only=True)
    return {name: value.to(device) if is_on_device else value for name, (value, is_on_device) in stored.items()}


class InputChecks(OperatorMode):
    """Follows the inputs through one eager call. Afterwards it can check the inputs of other calls."""

    def __init__(self, tensors: Sequence[torch.Tensor], names: Sequence[str], *, is_onnx: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_onnx = is_onnx
        self._inputs = {storage_of(tensor): position for position, tensor in enumerate(tensors)}
        self._mask = next((at for at, name in enumerate(names) if name.endswith(MASK)), None)
        # The tensors are kept, so that no later one gets the same storage.
        self._from_inputs = {storage_of(tensor): tensor for tensor in tensors}
        self._may_be_nan: dict[int, torch.Tensor] = {}
        self._index_limits: set[tuple[int, int]] = set()
        self._has_attention = False
        self.unsafe_operator: str | None = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__.strip("_")
        result = operator(*args, **(kwargs or {}))
        given = _tensors((args, kwargs))
        made = _tensors(result)
        if any(storage_of(tensor) in self._from_inputs for tensor in given):
            self._from_inputs.update({storage_of(tensor): tensor for tensor in made})
            if not self._is_safe(name, args, given):
                self.unsafe_operator = name
            divides_by_number = name == "div" and not isinstance(args[1], torch.Tensor)
            is_source = name in operators.MAY_GIVE_NAN and not divides_by_number
            if is_source or any(storage_of(tensor) in self._may_be_nan for tensor in given):
                self._may_be_nan.update({storage_of(tensor): tensor for tensor in made})
        return result

    def _is_safe(self, name: str, args: Any, given: list[torch.Tensor]) -> bool:
        if name == "embedding" and storage_of(args[1]) in self._inputs:
            self._index_limits.add((self._inputs[storage_of(args[1])], len(args[0])))
        elif name in operators.INDEXING or (name in operators.DIVIDING and not given[0].is_floating_point()):
            whole_numbers = [tensor for tensor in given[1:] if tensor.dtype in (torch.int32, torch.int64)]
            if any(storage_of(tensor) in self._from_inputs for tensor in whole_numbers):
                return False
        if not self._is_onnx:
            return True
        if "attention" in name:
            self._has_attention = True
            return len(given) == 3 or self._mask is not None
        if name.startswith("upsample_nearest"):
            return all(scale in (1, 2, 4, 8) for scale in pytree.tree_leaves(args[2:]) or [None])
        loses_nan = name.removesuffix("_with_indices") in operators.LOSING_NAN
        if loses_nan and any(storage_of(tensor) in self._may_be_nan for tensor in given):
            return False
        is_integer_product = name == "mul" and not any(tensor.is_floating_point() for tensor in given)
        return name.removesuffix("_forward") not in operators.WRONG_UNLESS_REWRITTEN and not is_integer_product

    def check(self, tensors: Sequence[torch.Tensor]) -> None:
        for position, rows in self._index_limits:
            lowest, highest = tensors[position].aminmax()
            if int(lowest) < 0 or int(highest) >= rows:
                raise FallBack(operators.BAD_INDEX)
        if self._is_onnx and not all(tensor.sum().isfinite() for tensor in tensors if tensor.is_floating_point()):
            raise FallBack(operators.NOT_FINITE)
        if self._has_attention and self._mask is not None and not (tensors[self._mask][..., 0] == 1).all():
            raise FallBack("a row that starts with padding")


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor) and not leaf.is_nested]
