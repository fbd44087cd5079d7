"""Puts a handler around the `forward` of module classes.

The class is changed and not the instance, so a module keeps its attributes and can still be copied and pickled.
This also sees a program that calls `forward` directly.
"""

import atexit
import functools
import types
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

Forward = Callable[..., Any]
# Gets the module, its class's own `forward`, and the call's arguments.
Handler = Callable[[nn.Module, Forward, tuple[Any, ...], dict[str, Any]], Any]
# Not None below a function that `torch.compile` has made.
_dynamo_callback: Any = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)
_MADE_BY = "accel_runner_wrappers"


def unwrapped(function: Any) -> Any:
    # By the code's name, because `functools.wraps` copies every attribute to the program's own wrappers.
    while type(function) is types.FunctionType and function.__code__.co_name.startswith("accel_runner_"):
        function = function.__wrapped__  # type: ignore[attr-defined]
    return function


class Wrappers:
    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._is_on = True
        # `torch.export` sets a flag for the whole process. Calls under it usually skip the handler.
        self.handles_exports = False
        # The name of each class's wrapped method. A class keeps its script's variables alive, so none is held here.
        self._wrapped = weakref.WeakKeyDictionary[type, str]()

    def wrap_new_modules(self, is_wanted: Callable[[type], bool], at_exit: Callable[[], None] = lambda: None) -> None:
        """A class is wrapped when an instance is made, because decorators may still change it after its definition.

        `at_exit` must drop all that the handler holds of the program.
        """

        def wrapping(method: Any) -> Any:
            @functools.wraps(method)
            def accel_runner_wrap_class(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                if self._is_on and not torch.compiler.is_compiling() and is_wanted(type(module)):
                    self.wrap(type(module))
                return method(module, *args, **kwargs)

            return accel_runner_wrap_class

        # The second makes copies and unpickled modules.
        for name in ("__init__", "__setstate__"):
            setattr(nn.Module, name, wrapping(getattr(nn.Module, name)))
        # The later one runs first.
        atexit.register(at_exit)
        atexit.register(self.switch, on=False)

    def wrap(self, kind: type) -> None:
        if any(base.__module__.partition(".")[0] == "vllm" for base in kind.__mro__):
            # Its cache's keys hold the code of each `forward` that it compiles, also that of torch's own layers.
            self.switch(on=False)
            return
        owner: Any = next(base for base in kind.__mro__ if "forward" in vars(base))
        name = "forward"
        original = vars(owner)["forward"]
        if is_compiled(kind):
            owner = kind
            name = "__call__"
            original = kind.__call__
        elif owner is nn.Module:
            return
        if type(original) is types.FunctionType and not self._is_ours(original):
            self._wrap_method(owner, name, original)

    def _wrap_method(self, owner: type, name: str, original: Any) -> None:
        # TorchScript compiles the original's source with the wrapper's globals, so the wrapper gets the original's.
        to_handler = functools.partial(self._call, name)
        plain = _wrapper(original, torch.compiler.is_dynamo_compiling, _dynamo_callback, to_handler)
        wrapper = types.FunctionType(plain.__code__, original.__globals__, closure=plain.__closure__)
        functools.update_wrapper(wrapper, original)
        vars(wrapper)[_MADE_BY] = id(self)
        # A metaclass may refuse, or do more than store it.
        type.__setattr__(owner, name, wrapper)
        self._wrapped[owner] = name

    def _is_ours(self, function: Any) -> bool:
        while function is not unwrapped(function):
            if vars(function).get(_MADE_BY) == id(self):
                return True
            function = function.__wrapped__
        return False

    def switch(self, *, on: bool, but_not: Collection[type] = ()) -> None:
        """While they are off, the classes have their own functions."""
        self._is_on = on
        for owner, name in list(self._wrapped.items()):
            method = vars(owner).get(name)
            if type(method) is not types.FunctionType or any(issubclass(kind, owner) for kind in but_not):
                continue
            if on and not self._is_ours(method):
                self._wrap_method(owner, name, method)
            elif not on and method is not unwrapped(method) and vars(method).get(_MADE_BY) == id(self):
                type.__setattr__(owner, name, vars(method)["__wrapped__"])

    def _call(
        self, name: str, module: nn.Module, original: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # Otherwise this is a `super().forward(...)`, or the program has put its own function around ours.
        current = getattr(type(module), name, None)
        is_outer_call = current is not original and unwrapped(current) is unwrapped(original)
        if is_outer_call and (self.handles_exports or not torch.compiler.is_compiling()):
            return self._handler(module, original, args, kwargs)
        return original(module, *args, **kwargs)


def is_compiled(kind: type) -> bool:
    """The modules of TorchScript and `torch.compile`. Their classes have no `forward`, so `__call__` is wrapped."""
    return kind.__module__.startswith(("torch.jit.", "torch._dynamo."))


class OperatorMode(TorchDispatchMode):
    """Sees each operator. torch's own base class would import Dynamo at the first call, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def hide_from_dynamo() -> None:
    """`torch.compile` must make the same graphs with and without the wrappers, or its cache would miss.

    They share one code object. As a frame of Dynamo's, they would also share its limit of graphs and its seen shapes.
    """
    from torch._dynamo import eval_frame, trace_rules

    eval_frame.skip_code(_wrapper(print, bool, bool, print).__code__)
    is_torchs_own = trace_rules.check

    def check_original(function: Any, *args: Any, **kwargs: Any) -> bool:
        original = unwrapped(getattr(function, "__func__", function))
        is_wrapper = original is not getattr(function, "__func__", function)
        return is_torchs_own(original if is_wrapper else function, *args, **kwargs)

    trace_rules.check = check_original  # type: ignore[assignment]


def _wrapper(
    _original: Forward, _is_compiling: Callable[[], bool], _callback: Callable[[], Any], _to_handler: Handler
) -> Any:
    def accel_runner_forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or _callback() is not None:
            return _original(self, *args, **kwargs)
        return _to_handler(self, _original, args, kwargs)

    return accel_runner_forward
