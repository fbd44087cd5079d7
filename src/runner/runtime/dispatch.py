"""The one loop around a call: choose a package, validate it once, run it, or fall back to eager.

`runner.load`, `exec` and the benchmark of a warm job all use it, so what is timed is what runs.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from ..packages.call import TRACER, FallBack
from . import speculation
from .captured_module import NOT_CAPTURED
from .package import EAGER_IS_FASTER, FIRST_CALL, OTHER_ARGUMENTS, OTHER_AUTOCAST, CallOutcome, Package

# Falling back for these is no news to the user.
EXPECTED = (FIRST_CALL, EAGER_IS_FASTER, NOT_CAPTURED, TRACER)


def dispatch(
    packages: Sequence[Package], module: nn.Module, eager: Callable[..., Any], args: Any, kwargs: Any
) -> CallOutcome:
    """`eager` takes the call's arguments. If the input is at fault, it raises the usual error."""
    if not any(package.speculator for package in packages):
        return _dispatch(packages, module, eager, args, kwargs)
    tokens, cache = speculation.tokens_and_cache(args, kwargs)
    speculation.note_tokens(tokens, cache)
    outcome = _dispatch(packages, module, eager, args, kwargs)
    if cache is None:
        speculation.note_tokens(*speculation.tokens_and_cache(args, kwargs, outcome.output))
    return outcome


def _dispatch(
    packages: Sequence[Package], module: nn.Module, eager: Callable[..., Any], args: Any, kwargs: Any
) -> CallOutcome:
    reason = OTHER_ARGUMENTS
    for package in packages:
        try:
            call = package.accept(module, args, kwargs)
            if package.is_validated(call):
                return package.run(module, call)
        except FallBack as cause:
            # The package that came nearest gives the reason.
            if reason in (OTHER_ARGUMENTS, OTHER_AUTOCAST) and str(cause) != OTHER_ARGUMENTS:
                reason = str(cause)
        except Exception as error:  # noqa: BLE001 - engines raise types of their own, and the call must go on
            reason = f"inputs on which the package raises {type(error).__name__}"
        else:
            return package.validate_on_call(module, call, eager)
    return CallOutcome(eager(*args, **kwargs), reason)
