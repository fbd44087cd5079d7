"""Runs a program's convolutions so that MIOpen has to search for none that comes only once.

Each runs as it is, without the vendor's library, or as larger problems whose output is cropped.

The router takes the place of `aten::convolution`. That operator is the one place that sees every convolution: on all
threads, after autocast, and below autograd. So gradients are computed for the program's own sizes, and `torch.compile`
and export trace the program's own graph.
"""

import atexit
import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..backends.rocm import exec_files, find_db
from ..backends.rocm.adapting import Piece, WarmedProblems
from ..backends.rocm.keys import ConvProblem, spatial
from ..backends.rocm.problems import CHANNELS_LAST, ConvCall, has_channels_last_strides, keeps_channels_last, problem_of
from .compiler_hooks import records
from .environment import ExecSettings
from .intercept import after_import
from .messages import describe, warn_about_fault, warn_once

# A problem that could not be adapted this many times is worth one search.
CALLS_BEFORE_SEARCH = 8
_MAX_DECISIONS = 50_000

# Runs a call, given the arguments of `aten::convolution`.
_Decision = Callable[[tuple[Any, ...]], torch.Tensor]
# Servers are often killed, so counts are written as they come. A frequent problem is written in batches, and a kill
# loses at most this share of its calls.
_UNWRITTEN_SHARE = 1 / 8
# A server may meet new sizes for ever.
_MAX_PROBLEMS = 50_000
_C: Any = torch._C
_low_level_convolution: Callable[..., torch.Tensor] = torch._convolution
# From torch 2.9 on, the older getter raises in a program that uses the newer precision settings.
_HAS_PRECISION_SETTINGS = hasattr(_C, "_get_fp32_precision_getter")
_EVERY_DEVICE = ("CPU", "CUDA", "XPU", "MPS", "PrivateUse1")
# A library's kernels are removed when it is garbage collected.
_libraries: list[Any] = []


def install(settings: ExecSettings) -> None:
    # The router's fallback needs these. If this torch lacks them, it is better to fail now and change nothing.
    program_flags()
    router = ConvolutionRouter(settings)
    after_import("torch._dynamo", router.hide_from_dynamo)
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    # ROCm's torch calls its devices CUDA.
    for dispatch_key in _EVERY_DEVICE if settings.find_db else ("CUDA",):
        library.impl("convolution", router.run, dispatch_key)
    # Or torch would refuse the program's own kernel for this operator.
    torch.library._impls.difference_update(library._op_impls)


class _DeviceCache(NamedTuple):
    warmed: WarmedProblems
    route: exec_files.Route


class ConvolutionRouter:
    def __init__(self, settings: ExecSettings) -> None:
        self._settings = settings
        log = Path(str(settings.results_folder), exec_files.MISSES_FILE)
        self._misses = MissCounter(log if settings.logs_misses else None)
        self._reported: set[str] = set()
        self._devices: dict[torch.device, _DeviceCache | None] = {}
        self._decisions: dict[tuple[Any, ...], _Decision] = {}
        # Calls that run as they are: their other arguments, by their tensors' shapes and type.
        self._unchanged: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        self._route = self._route_call

    def run(self, *arguments: Any) -> torch.Tensor:
        """Every convolution pays for this function, so a warmed call that was seen before takes the shortest way."""
        source = arguments[0]
        if self._unchanged.get((source.shape, arguments[1].shape, source.dtype)) == arguments[3:]:
            return _low_level_convolution(*arguments, *program_flags())
        return self._route(arguments)

    def hide_from_dynamo(self) -> None:
        """After a graph break, Dynamo would compile the router as if it were part of the program."""
        with records.not_fatal("torch.compile may trace it"):
            for function in (ConvolutionRouter.run, program_flags):
                torch._dynamo.eval_frame.skip_code(function.__code__)
            self._route = torch._dynamo.disable(self._route_call)

    def _route_call(self, arguments: tuple[Any, ...]) -> torch.Tensor:
        source, weight, _, stride, padding, dilation, transposed, output_padding, groups = arguments
        tensors = (source.shape, source.stride(), source.dtype, source.get_device(), weight.shape, weight.stride())
        signature = (tensors, tuple(stride), tuple(padding), tuple(dilation), transposed, tuple(output_padding), groups)
        decision = self._decisions.get(signature)
        # `torch.jit.trace` would keep our padding, with its fixed sizes, in the traced graph.
        if decision is _convolve or not _C._get_cudnn_enabled() or _C._get_tracing_state() is not None:
            return _convolve(arguments)
        try:
            if decision is None:
                decision = self._decide(ConvCall(*arguments))
                self._remember(signature, decision, arguments)
            if decision is not _convolve:
                return decision(arguments)
        except Exception as error:  # noqa: BLE001 - whatever went wrong, the program gets its own call
            # The traceback would keep our padded copies in memory during that call.
            fault = error.with_traceback(None)
        else:
            return _convolve(arguments)
        # If this raises too, the program's call is wrong and the fault is not ours.
        output = _convolve(arguments)
        self._remember(signature, _convolve, arguments)
        warn_about_fault("a convolution runs as it is", fault)
        return output

    def _remember(self, signature: tuple[Any, ...], decision: _Decision, arguments: tuple[Any, ...]) -> None:
        if len(self._decisions) >= _MAX_DECISIONS:
            self._decisions.clear()
            self._unchanged.clear()
            self._reported.clear()
        self._decisions[signature] = decision
        # The short way does not look at strides, which matter only if MIOpen gets channels-last tensors. It does not
        # look at the device either: with two kinds of GPU in one process, that can cost a search on the second.
        if decision is _convolve and not keeps_channels_last(torch):
            source, weight = arguments[:2]
            self._unchanged[source.shape, weight.shape, source.dtype] = arguments[3:]

    def _decide(self, call: ConvCall) -> _Decision:
        problem = problem_of(call)
        if problem is None or not call.source.numel() or not _output_padding_is_valid(call):
            return _convolve
        key = problem.key()
        cache = self._cache_for(call.source.device)
        if cache is None or key in cache.warmed:
            return _convolve
        memory_format = _output_format(call)
        adaptation = cache.warmed.adapt(key)
        if adaptation is None:
            if key not in self._reported:
                self._reported.add(key)
                records.log("miopen", key, "no warmed problem is near it")
            return partial(self._run_miss, cache, key, memory_format)
        if cache.route == "adapted":
            return lambda arguments: _convolve_adapted(ConvCall(*arguments), problem, adaptation.pieces, memory_format)
        if cache.route == "library_off":
            return lambda arguments: convolve_without_library(ConvCall(*arguments), memory_format)
        return _convolve

    def _run_miss(
        self, cache: _DeviceCache, key: str, memory_format: torch.memory_format, arguments: tuple[Any, ...]
    ) -> torch.Tensor:
        if key in cache.warmed or cache.route in ("as_is", "fast_find"):
            output = _convolve(arguments)
        elif self._misses.calls(key) >= CALLS_BEFORE_SEARCH and not _is_capturing_a_graph(arguments[0]):
            output = _convolve(arguments)
            cache.warmed.add(key)
        else:
            output = convolve_without_library(ConvCall(*arguments), memory_format)
        self._misses.add(key)
        return output

    def _cache_for(self, device: torch.device) -> _DeviceCache | None:
        """None if the cache could not be read. The first such call raises, so that the user is told."""
        if device not in self._devices:
            try:
                self._devices[device] = self._read_cache(device)
            except Exception:
                self._devices[device] = None
                raise
        return self._devices[device]

    def _read_cache(self, device: torch.device) -> _DeviceCache:
        settings = self._settings
        if torch.version.hip and (causes := find_db.defeating_flags(torch)):
            warn_once("flags", f"the warmed cache cannot help: {'; '.join(causes)}")
        if torch.version.hip and settings.kernels_root:
            # One version of MIOpen must not load another's kernels. Asking torch for the version starts the GPU's
            # runtime, which must not happen before the program itself uses the GPU.
            os.environ[find_db.KERNELS_VARIABLE] = str(Path(settings.kernels_root, find_db.miopen_version_text(torch)))
        if settings.find_db:
            return _DeviceCache(WarmedProblems(find_db.read_keys(Path(settings.find_db))), settings.route or "adapted")
        folder = Path(str(settings.results_folder))
        stored_route, target = exec_files.read_route(folder, find_db.MiopenTarget.of(torch, device))
        warmed = WarmedProblems(exec_files.warmed_keys(folder, target))
        if not warmed and any(folder.glob("*.ufdb.txt")):
            version = find_db.miopen_version_text(torch)
            warn_once("target", f"{folder} has no results for {target.gpu} with MIOpen {version}; warm it here")
        route = settings.route or stored_route
        if route == "fast_find":
            # MIOpen reads this at its first convolution, which is still to come.
            os.environ.setdefault(find_db.FIND_MODE_VARIABLE, "FAST")
        return _DeviceCache(warmed, route)


def _output_padding_is_valid(call: ConvCall) -> bool:
    """An invalid call must raise as it always did, and adapting would make it valid."""
    if not call.transposed:
        return True
    dimensions = call.source.dim() - 2
    extra = spatial(call.output_padding, dimensions, 0)
    stride = spatial(call.stride, dimensions, 0)
    dilation = spatial(call.dilation, dimensions, 0)
    return all(more < max(step, gap, 1) for more, step, gap in zip(extra, stride, dilation, strict=True))


def _is_capturing_a_graph(source: torch.Tensor) -> bool:
    """A search synchronises the device, which would end the capture of a CUDA graph with an error."""
    return source.is_cuda and torch.cuda.is_current_stream_capturing()


def program_flags(use_library: bool = True) -> tuple[bool, bool, bool, bool]:
    """The last arguments of `aten::_convolution`: benchmark, deterministic, cudnn_enabled and allow_tf32."""
    if _HAS_PRECISION_SETTINGS:
        allow_tf32 = _C._get_fp32_precision_getter("cuda", "conv") == "tf32"
    else:
        allow_tf32 = _C._get_cudnn_allow_tf32()
    deterministic = _C._get_cudnn_deterministic() or _C._get_deterministic_algorithms()
    return _C._get_cudnn_benchmark(), deterministic, use_library and _C._get_cudnn_enabled(), allow_tf32


def _convolve(arguments: Sequence[Any], use_library: bool = True) -> torch.Tensor:
    """What torch's own `aten::convolution` does."""
    return _low_level_convolution(*arguments, *program_flags(use_library))


def _output_format(call: ConvCall) -> torch.memory_format:
    """The memory format in which torch would return this call's output. Raises if the call is not valid."""
    call = call.as_2d()
    backend = _C._select_conv_backend(*call)
    chosen: torch.memory_format = _C._conv_determine_backend_memory_format(call.source, call.weight, backend)
    return chosen


def convolve_without_library(call: ConvCall, memory_format: torch.memory_format) -> torch.Tensor:
    """torch's own kernels need no search. They may choose other strides than the library would."""
    full = call.as_2d()
    output = _as_one_product(full) if _has_separate_patches(full) else _convolve(full, use_library=False)
    wanted = torch.empty_like(output, memory_format=memory_format)
    if output.stride() != wanted.stride():
        output = wanted.copy_(output)
    return output.squeeze(2) if call.source.dim() == 3 else output


def _has_separate_patches(call: ConvCall) -> bool:
    """As in a video's patch embedding. torch's own 3-D kernel would loop over its samples, often thousands."""
    kernel = call.weight.shape[2:]
    is_plain = not call.transposed and call.groups == 1 and set(call.padding) == {0} and set(call.dilation) == {1}
    return is_plain and len(kernel) == 3 and spatial(call.stride, len(kernel)) == tuple(kernel)


def _as_one_product(call: ConvCall) -> torch.Tensor:
    patches = call.source
    for dimension, size in enumerate(call.weight.shape[2:], start=2):
        patches = patches.unfold(dimension, size, size)
    # [samples, depth, height, width, channels, *kernel]
    rows = patches.movedim(1, 4).flatten(4)
    return torch.nn.functional.linear(rows, call.weight.flatten(1), call.bias).movedim(-1, 1)


def _convolve_adapted(
    call: ConvCall, problem: ConvProblem, pieces: Sequence[Piece], memory_format: torch.memory_format
) -> torch.Tensor:
    """Zeros after the input's end change no output that is kept, because a convolution pads with zeros anyway."""
    full = call.as_2d()
    own_area = [slice(0, length) for length in problem.out_size]
    output = None
    start = 0
    for piece in pieces:
        samples = min(piece.batch, problem.batch - start)
        source = _padded(full.source, start, samples, piece)
        larger = _convolve(full._replace(source=source, output_padding=_output_padding(problem, piece)))
        if output is None:
            shape = (problem.batch, problem.out_channels, *problem.out_size)
            output = torch.empty(shape, dtype=larger.dtype, device=larger.device, memory_format=memory_format)
        output[start : start + samples].copy_(larger[(slice(0, samples), slice(None), *own_area)])
        start += samples
    assert output is not None
    return output.squeeze(2) if call.source.dim() == 3 else output


def _padded(source: torch.Tensor, start: int, samples: int, piece: Piece) -> torch.Tensor:
    part = source[start : start + samples]
    shape = (piece.batch, source.shape[1], *piece.in_size)
    if part.shape == shape:
        return part
    # The layout is part of the problem, so the copy keeps the input's.
    layout = CHANNELS_LAST[len(piece.in_size)] if has_channels_last_strides(source) else torch.contiguous_format
    padded = torch.empty(shape, dtype=part.dtype, device=part.device, memory_format=layout).zero_()
    padded[tuple(slice(0, length) for length in part.shape)].copy_(part)
    return padded


def _output_padding(problem: ConvProblem, piece: Piece) -> tuple[int, ...]:
    """What makes a transposed convolution's output as large as the warmed one's."""
    none = spatial([0], len(piece.in_size))
    if problem.direction == "F":
        return none
    unpadded = problem._replace(in_size=piece.in_size).with_out_size(none).out_size
    return tuple(wanted - length for wanted, length in zip(piece.out_size, unpadded, strict=True))


class MissCounter:
    """Counts the calls of the problems that could not be adapted, and adds them to the cache's miss log."""

    def __init__(self, log: Path | None) -> None:
        self._log = log
        self._calls: Counter[str] | None = None
        self._unwritten: dict[str, int] = {}
        atexit.register(self._write_all)
        # The parent writes its own counts.
        os.register_at_fork(after_in_child=self._unwritten.clear)

    def calls(self, key: str) -> int:
        """In this process and in earlier ones."""
        return self._all_calls()[key]

    def add(self, key: str) -> None:
        calls = self._all_calls()
        if len(calls) >= _MAX_PROBLEMS:
            self._write_all()
            calls = self._calls = Counter(dict(calls.copy().most_common(exec_files.KEPT_PROBLEMS)))
        calls[key] += 1
        unwritten = self._unwritten.pop(key, 0) + 1
        if unwritten >= _UNWRITTEN_SHARE * calls[key]:
            self._write({key: unwritten})
        else:
            self._unwritten[key] = self._unwritten.get(key, 0) + unwritten

    def _all_calls(self) -> Counter[str]:
        if self._calls is None:
            try:
                self._calls = exec_files.read_misses(self._log) if self._log else Counter()
            except OSError as error:
                self._calls = Counter()
                self._stop_logging(error)
        return self._calls

    def _write_all(self) -> None:
        if self._unwritten:
            self._write(dict(self._unwritten))
            self._unwritten.clear()

    def _write(self, calls: dict[str, int]) -> None:
        if log := self._log:
            try:
                exec_files.append_misses(log, calls)
            except OSError as error:
                self._stop_logging(error)

    def _stop_logging(self, error: OSError) -> None:
        warn_once("miss log", f"misses are not logged in {self._log} ({describe(error)})")
        self._log = None
