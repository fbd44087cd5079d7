"""Runs a forward pass as a trial, and records every Python value that it reads and all that it changes."""

import contextvars
import gc
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ...remembered import Remembered
from ..reads import name_of
from ..watch import ABSENT
from .effects import SideEffect, TensorEffects, Undo, why_impure
from .frames import OURS, TRUSTED, Frame, origin_of
from .read_log import IS_SUBCLASS, ReadLog

# The parts of nn.Module whose reads are known without following them. That halves the checks before a call.
_MODULE_PLUMBING = ("_wrapped_call_impl", "_call_impl", "inner", "__getattr__", "__setattr__")
_ASKS_IF_EXPORTING = ("is_compiling", "is_exporting", "is_dynamo_compiling", "is_in_onnx_export")
# What their Python code calls in C only launches kernels. A CUDA graph can repeat that, and an export cannot.
_KERNEL_LIBRARIES = frozenset(
    {"bitsandbytes", "causal_conv1d", "flash_attn", "flash_attn_interface", "sageattention", "torchao", "xformers"}
)


@dataclass
class TrialCall:
    """What one call did. Complete after the block."""

    # Why no package can stand for the call, in a sentence that starts with "it".
    problem: str | None = None
    # The same for what only a capture of the module's own call can stand for. Without CUDA graphs it is a problem.
    foreign: str | None = None
    # The tensors that it changed, by their positions in the log, each with whether it did so in place.
    state: dict[int, bool] = field(default_factory=dict)
    # Those of them whose earlier values may matter. Without any, the call can be repeated.
    carried: list[int] = field(default_factory=list)
    remembered: list[Remembered] = field(default_factory=list)
    written_inputs: list[torch.Tensor] = field(default_factory=list)
    # Whether any Python code has looked at a tensor's value.
    reads_values: bool = False
    # The instructions of the user's own code that ran.
    path: set[tuple[types.CodeType, int]] = field(default_factory=set)
    # The names that it assigned to, also without changing them, each with its `users_line`.
    assigned: dict[str, str] = field(default_factory=dict)
    # The files that it followed, with their origins.
    files: dict[str, str] = field(default_factory=dict)


class Tracer(AbstractContextManager["Tracer"]):
    """Calling it makes a trial call, and returns the output. All changes are undone when its `with` block ends.

    Before a call does something that cannot be undone, the block ends early, and `result` has the problem.
    """

    def __init__(self, log: ReadLog, device: torch.device, inputs: Sequence[torch.Tensor] = ()) -> None:
        self.log = log
        self.result = TrialCall()
        self.undo = Undo(device)
        self.tensors = TensorEffects()
        self.frames: dict[types.FrameType, Frame] = {}
        self._asks_if_exporting = False
        self._decides_by_values = False
        self.tensors.on_value_read = self._on_value_read
        self.outer_context = contextvars.copy_context()
        self._inputs = inputs
        self._can_capture = hasattr(torch.get_device_module(device), "CUDAGraph")
        self._trusted_frame: types.FrameType | None = None
        for tensor in inputs:
            self.tensors.add(tensor)
        log.start(self.undo, self.tensors)

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = (sys.gettrace(), sys.getprofile())
        context = contextvars.copy_context()
        # Python 3.12 reports instructions only if a frame has asked for that before tracing starts.
        sys._getframe().f_trace_opcodes = True
        with warnings.catch_warnings(), ExitStack() as stack, self.tensors:
            # A collection would run the program's finalizers and callbacks, and they would count as the module's.
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            warnings.simplefilter("ignore")
            sys.setprofile(self._on_c_call)
            sys.settrace(self._on_frame)
            try:
                output = context.run(function, *args, **kwargs)
            except SideEffect as effect:
                self.result.problem = self.result.problem or str(effect)
            finally:
                sys.settrace(before[0])
                sys.setprofile(before[1])
        for variable, value in context.items():
            if self.log.knows(variable) and variable.get(ABSENT) is not value:
                self.result.problem = f"it changes its own state: each call sets {variable.name}"
        # Also if the module has caught it.
        if self.result.problem:
            raise SideEffect(self.result.problem)
        return output

    def stop(self, problem: str, *, is_foreign: bool = False) -> None:
        """Ends the call, unless a CUDA graph can repeat what it does."""
        packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in self.frames]
        is_foreign = is_foreign or problem.endswith(IS_SUBCLASS) or not _KERNEL_LIBRARIES.isdisjoint(packages[-1:])
        if is_foreign and self._can_capture:
            self.result.foreign = self.result.foreign or problem
            return
        self.result.problem = self.result.problem or problem + self.users_line()
        raise SideEffect(problem)

    def users_line(self) -> str:
        frames = [frame for frame, state in self.frames.items() if state.is_users]
        return f" ({Path(frames[-1].f_code.co_filename).name} line {frames[-1].f_lineno})" if frames else ""

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        log = self.log
        result = self.result
        # It would make a cycle, which keeps the module alive until the next garbage collection.
        self.tensors.on_value_read = lambda: None
        for tensor in self.tensors.read_by_python:
            log.read(tensor, "values")
        result.remembered = log.remembered()
        remembered = [position for one in result.remembered for position in log.positions_of(one)]
        replaced = [position for position in log.replaced_tensors() if position not in remembered]
        changed, drew_random_numbers = self.undo.run()
        for tensor in self.tensors.undo():
            if any(tensor is given for given in self._inputs):
                result.written_inputs.append(tensor)
            else:
                result.state[log.position_of(tensor)] = True
        result.state.update(dict.fromkeys(replaced, False))
        result.carried = [at for at in result.state if id(log.values[at]) not in self.tensors.overwritten]
        changed = sorted(set(changed) - {name_of(log.reads, position) for position in (*replaced, *remembered)})
        if changed:
            line = result.assigned.get(changed[0].rpartition(".")[2], "")
            result.problem = result.problem or f"it changes its own state: each call sets {changed[0]}{line}"
        if drew_random_numbers:
            result.problem = result.problem or "it draws random numbers"
        if self._asks_if_exporting and self._decides_by_values:
            result.problem = result.problem or "its Python code decides by the values in a tensor, except when exported"
        return isinstance(error, SideEffect)

    def _on_value_read(self) -> None:
        """A known library may look at values by itself, to choose between equal ways to compute."""
        self.result.reads_values = True
        stack = list(self.frames.values())
        if stack and (stack[-1].is_users or any(frame.asks_if_exporting for frame in stack)):
            self._decides_by_values = True

    def _on_frame(self, frame: types.FrameType, event: str, _: Any) -> Any:
        # An exception from the other hook has removed it, and `finally` blocks are still to run.
        sys.setprofile(self._on_c_call)
        if self._trusted_frame:
            return None
        code, caller = frame.f_code, self.frames.get(frame.f_back)  # type: ignore[arg-type]
        origin = origin_of(code, frame.f_globals)
        module_name = str(frame.f_globals.get("__name__"))
        if origin != "user" and module_name.partition(".")[0] in TRUSTED:
            self._trusted_frame = frame
            return None
        if module_name.startswith("triton.runtime"):
            self.stop("it launches a Triton kernel", is_foreign=True)
            self._trusted_frame = frame
            return None
        if origin == "torch":
            if module_name == "torch.serialization":
                self.stop("it reads or writes a file")
            if caller and caller.is_users and code.co_name in _ASKS_IF_EXPORTING:
                caller.asks_if_exporting = self._asks_if_exporting = True
        if module_name == "torch.nn.modules.module" and code.co_name in _MODULE_PLUMBING:
            if code.co_name == "_call_impl":
                self.log.read_call_of(frame.f_locals["self"])
            elif code.co_name == "__setattr__":
                self._trusted_frame = frame
            return None
        if origin in ("torch", "not followed") or (origin == "standard" and not caller):
            return None
        self.result.files[code.co_filename] = origin
        self.frames[frame] = Frame(self, frame, is_users=origin == "user")
        # Python 3.13 reports instructions only if the frame has its tracer by the time that it asks for them.
        frame.f_trace = self._on_instruction
        frame.f_trace_opcodes = True
        frame.f_trace_lines = False
        return self._on_instruction

    def _on_instruction(self, frame: types.FrameType, event: str, value: Any) -> Any:
        state = self.frames.get(frame)
        if state is None:
            return None
        if event == "opcode":
            state.step()
        elif event == "exception":
            sys.setprofile(self._on_c_call)
            state.forget_stack()
        elif event == "return":
            del self.frames[frame]
            if caller := self.frames.get(frame.f_back):  # type: ignore[arg-type]
                caller.returned.append(value)
            else:
                self.log.read_whole(value)
        return self._on_instruction

    def _on_c_call(self, frame: types.FrameType, event: str, function: Any) -> None:
        if event == "return" and frame is self._trusted_frame:
            self._trusted_frame = None
        if event != "c_call" or self._trusted_frame:
            return
        state = self.frames.get(frame)
        file = frame.f_code.co_filename
        if not state and (origin_of(frame.f_code, frame.f_globals) != "not followed" or file.startswith(OURS)):
            return
        if state:
            state.on_c_call(function)
        # Libraries warn of deprecations in each call, and Python shows that once: in the first call, which is eager.
        is_librarys_warning = function is warnings.warn and not (state and state.is_users)
        if not is_librarys_warning and (problem := why_impure(function)):
            self.stop(problem)
