"""`torch.compile`: counting what it compiles, and the parts of a warm start that its own cache does not cover.

It is also kept from loading a graph that was made with an earlier version of a custom operator.

torch has two caches. The first goes by Dynamo's graph, where an operator is only a name. A hit there skips the tracing
of its backward, its fake function and its decomposed body. No digest could cover all that such code may read, so these
graphs are traced again in each process.

The second cache goes by the traced graphs, which hold all that the code has done, and saves the compiling. Its key
lacks only what an operator declares about itself, and we add that.
"""

import inspect
import os
import shlex
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor import codecache, decomposition, lowering
from torch.utils import _pytree

from ...backends.compile_caches import INDUCTOR
from ...backends.extension_builds import digest
from ...backends.fingerprint import processor_fingerprint
from ...formats.files import write_text
from ..intercept import patch
from . import records

_NAME = "inductor"
# Beside a compiled kernel: the instruction sets of the processor that it was built on.
_NEEDS = ".needs"
_SAME_GRAPH = "a constant tensor, a Triton kernel or a setting of torch has changed, or its files were removed"
_thread = threading.local()
_TORCH_FOLDER = f"{Path(torch.__file__).parent}/"
_TORCH_NAMESPACES = {
    *("aten", "prims", "rngprims", "inductor", "inductor_prims", "profiler", "streams", "fsdp", "symm_mem", "_dtensor"),
    *("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"),
    *("mkl", "mkldnn", "onednn", "quantized", "_quantized", "quantized_decomposed"),
}
# A kernel for one of these dispatch keys runs while a graph is traced.
_TRACED_KEYS = ("Autograd", "Autocast", "Composite", "Functionalize", "FuncTorch", "ADInplaceOrView")
# The start of a key that no other process can have.
_TRACED_AGAIN = "atracedagain"


def install() -> None:
    folder = records.folder_of(_NAME)
    if not folder:
        return
    _trace_again(autograd_cache.AOTAutogradCache)
    _add_declarations_to_keys()
    builder = sys.modules["torch._inductor.cpp_builder"]
    _count_graphs(sys.modules["torch._inductor.compile_fx"], codecache.FxGraphCache)
    _watch_kernel_builds(builder.CppBuilder)
    if shlex.quote(str(folder)) != str(folder):
        _quote_in_commands(builder, str(folder))
    instruction_set = sys.modules["torch._inductor.cpu_vec_isa"].VecISA
    if hasattr(instruction_set, "_probe_load"):
        _remember_probes(instruction_set)


def _count_graphs(compiler: Any, cache: Any) -> None:
    @patch(cache, "prepare_key", is_static=True)
    def prepare_key_noted(*args: Any, original: Any, **kwargs: Any) -> Any:
        key, info = original(*args, **kwargs)
        _thread.cause = None if key else f"Inductor cannot cache this graph: {info.get('cache_bypass_reason')}"
        return key, info

    @patch(cache, "_lookup_graph", is_static=True)
    def look_up_counted(*args: Any, original: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        if found[0] is not None:
            records.hit(_NAME, os.environ.get(INDUCTOR.variable))
        return found

    @patch(compiler, "fx_codegen_and_compile")
    def compile_counted(graph: Any, inputs: Any, *args: Any, original: Any, **kwargs: Any) -> Any:
        cause = vars(_thread).pop("cause", None)
        is_backward = kwargs.get("is_backward", False)
        records.miss(_NAME, lambda: _describe(graph, inputs, is_backward), cause, otherwise=_SAME_GRAPH)
        return original(graph, inputs, *args, **kwargs)


def _describe(graph: Any, inputs: Any, is_backward: bool) -> records.Description:
    traced = getattr(torch._guards.TracingContext.try_get(), "traced_code", ())
    # The first ones may be torch's own wrappers.
    users_code = [code for code in traced if "/torch/" not in code.co_filename] or traced
    where = f" of {users_code[0].co_name} in {Path(users_code[0].co_filename).name}" if users_code else ""
    tensors = [f"{value.dtype}{list(value.shape)}" for value in inputs if isinstance(value, torch.Tensor)]
    facts = {
        "torch": str(torch.__version__),
        "the thread count": str(torch.get_num_threads()),
        "an input's shape or type": f"#{digest(tensors)}",
        "the graph": f"#{digest(graph.code)}",
        **_declarations(graph),
    }
    return f"{'backward ' if is_backward else ''}graph{where}", facts


def _watch_kernel_builds(builder: Any) -> None:
    """A kernel is built with `-march=native`, and its key does not say for which processor. Another could crash."""

    @patch(builder, "build")
    def build_counted(self: Any, *, original: Any) -> Any:
        target = Path(self.get_target_file_path())
        if target.suffix == ".so":
            cause = "its graph is new, or the compiler, the processor or the folder of torch or Python differs"
            records.log(_NAME, f"C++ kernel {target.name[:12]}", cause)
            with records.not_fatal("the cache does not say which processors can run a kernel"):
                target.parent.mkdir(parents=True, exist_ok=True)
                write_text(target.with_suffix(_NEEDS), _features())
        return original(self)

    @patch(codecache, "write")
    def write_checked(content: Any, extension: str, extra: str = "", *args: Any, original: Any, **kwargs: Any) -> Any:
        key, path = original(content, extension, extra, *args, **kwargs)
        if extension not in ("cpp", "main.cpp"):
            return key, path
        needs = Path(path).with_suffix(_NEEDS)
        if needs.exists() and set(needs.read_text().split()) - set(_features().split()):
            key, path = original(content, extension, extra + _features(), *args, **kwargs)
        _thread.library = Path(path).with_suffix(".so")
        return key, path

    if hasattr(codecache, "_precompile_header"):
        # The precompiled header lies outside the cache. It is made before Inductor looks whether a kernel is there.
        @patch(codecache, "_precompile_header")
        def precompile_if_needed(*args: Any, original: Any, **kwargs: Any) -> Any:
            library = getattr(_thread, "library", None)
            return None if library and library.exists() else original(*args, **kwargs)


def _quote_in_commands(builder: Any, folder: str) -> None:
    """Inductor splits its compiler's command at each space, also at one in the name of the cache's folder."""

    @patch(builder, "run_compile_cmd")
    def run_quoted(command: str, *args: Any, original: Any, **kwargs: Any) -> Any:
        return original(command.replace(f" {folder}", f" {shlex.quote(folder)}"), *args, **kwargs)


def _features() -> str:
    return processor_fingerprint()["processor_features"]


def _remember_probes(instruction_set: Any) -> None:
    """For each instruction set, Inductor starts a new Python that imports torch and loads a small library."""

    @patch(instruction_set, "_probe_load")
    def probe_once(self: Any, library: str, *, original: Any) -> bool:
        passed = Path(library).with_suffix(f".loads-on-{digest(processor_fingerprint())[:16]}")
        if passed.exists():
            return True
        if not original(self, library):
            return False
        with records.not_fatal("the processor is probed at each start"):
            passed.touch()
        return True


def _trace_again(cache: Any) -> None:
    """torch's own way to bypass the cache would not do: `standalone_compile` raises if it gets no entry."""
    this_process = os.urandom(16)

    @patch(autograd_cache, "autograd_cache_key")
    def key_of_this_process(module: Any, inputs: Any, *args: Any, original: Any, **kwargs: Any) -> Any:
        key, details = original(module, inputs, *args, **kwargs)
        with records.not_fatal("a graph is traced again"):
            if _is_all_torchs(getattr(module, "gm", module), inputs):
                return key, details
        unique = _TRACED_AGAIN + codecache.sha256_hash(key.encode() + this_process)
        return unique[: len(key)], details

    @patch(cache, "save", is_static=True)
    def save_if_reusable(key: str, entry: Any, remote: bool, *, original: Any) -> None:
        is_reusable = not key.startswith(_TRACED_AGAIN)
        original(key, entry, remote and is_reusable)
        if not is_reusable:
            # torch may have stored nothing, and `cache clean` removes what stays.
            shutil.rmtree(Path(cache._get_tmp_dir(), key), ignore_errors=True)


def _is_all_torchs(graph: Any, inputs: Any) -> bool:
    """Whether tracing Dynamo's graph would run no code but torch's."""
    # The modules may be layers that `allow_in_graph` has let in, and the inputs may be subclasses of Tensor.
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    if any(type(value).__module__.partition(".")[0] != "torch" for value in (*graph.modules(), *tensors)):
        return False
    return not _are_builtin_operators_changed() and all(map(_is_torchs_node, _nodes(graph)))


def _is_torchs_node(node: Any) -> bool:
    if any(map(_is_custom, _operators(node))):
        return False
    try:
        # torch leaves out subgraphs, such as those of `checkpoint` and of an `autograd.Function`.
        autograd_cache.check_node_safe(node)
    except autograd_cache.BypassAOTAutogradCache:
        return False
    # torch goes by a function's name, which `functools.wraps` copies.
    return not _is_written_outside_torch(node.target)


def _are_builtin_operators_changed() -> bool:
    """Dynamo's graph does not show which of them a call will reach."""
    for kernel in list(torch.library._impls):
        namespace, _, dispatch_key = kernel.split("/")
        if namespace == "aten" and dispatch_key.startswith(_TRACED_KEYS):
            return True
    rules = [*decomposition.decompositions.items(), *_lowerings().items()]
    return any(_is_foreign_rule(rule) for operator, rule in rules if not _is_custom(operator))


def _add_declarations_to_keys() -> None:
    @patch(codecache, "compiled_fx_graph_hash")
    def key_with_declarations(graph: Any, *args: Any, original: Any, **kwargs: Any) -> Any:
        key, details = original(graph, *args, **kwargs)
        obstacle: str | None = "its operators could not be examined"
        with records.not_fatal("a graph is compiled again"):
            declared = _declarations(graph)
            obstacle = _own_lowering(graph)
        if obstacle:
            raise codecache.BypassFxGraphCache(obstacle)
        if declared:
            key = key[0] + codecache.sha256_hash(digest([key, declared]).encode())
        return key, details


def _own_lowering(graph: Any) -> str | None:
    """A lowering runs only after the cache was asked, so no key can hold what it does."""
    rules = _lowerings()
    for node in _nodes(graph):
        for operator in _operators(node):
            if _is_foreign_rule(rules.get(operator)):
                return f"{operator} has a lowering from outside torch, whose code no key can cover"
    return None


def _lowerings() -> dict[Any, Any]:
    return {**lowering.lowerings, **getattr(lowering, "user_lowerings", {})}


def _declarations(graph: Any) -> dict[str, str]:
    """For each custom operator in a traced graph: a digest of its schema, its tags and its fake results."""
    found: dict[str, list[Any]] = {}
    for node in _nodes(graph):
        for operator in filter(_is_custom, _operators(node)):
            results = [_layout(value) for value in _pytree.tree_leaves(node.meta.get("val"))]
            tags = sorted(map(str, getattr(operator, "tags", ())))
            label = f"the schema or the fake function of {operator}"
            found.setdefault(label, []).append([str(getattr(operator, "_schema", "")), tags, results])
    return {label: f"#{digest(calls)}" for label, calls in found.items()}


def _layout(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        place = (value.stride(), value.storage_offset()) if value.layout == torch.strided else value.layout
        return f"{value.dtype} {value.device} {value.shape} {place}"
    is_number = isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool)
    return str(value) if is_number else type(value).__name__


def _nodes(graph: Any) -> Iterator[Any]:
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes


def _operators(node: Any) -> list[Any]:
    """An operator with side effects is an argument of the one that wraps it."""
    kinds = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
    return [value for value in (node.target, *node.args) if isinstance(value, kinds)]


def _is_custom(operator: Any) -> bool:
    return str(operator).partition(".")[0] not in _TORCH_NAMESPACES


def _is_foreign_rule(rule: Any) -> bool:
    return _is_written_outside_torch(inspect.unwrap(getattr(rule, "func", rule)))


def _is_written_outside_torch(function: Any) -> bool:
    if inspect.isbuiltin(function):
        package = (function.__module__ or "torch").partition(".")[0]
        return package != "torch" and package not in sys.stdlib_module_names
    return inspect.isfunction(function) and not function.__code__.co_filename.startswith(_TORCH_FOLDER)
