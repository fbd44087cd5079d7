"""`torch.compile`: counting what it compiles, and the parts of a warm start that its own cache does not cover."""

import os
import shlex
import sys
import threading
from pathlib import Path
from typing import Any

import torch

from ...backends.compile_caches import INDUCTOR_VARIABLE
from ...backends.extension_builds import digest
from ...backends.fingerprint import processor_fingerprint
from ...formats.files import write_text
from ..intercept import patch
from . import custom_operators, records

_NAME = "inductor"
# Beside a compiled kernel: the instruction sets of the processor that it was built on.
_NEEDS = ".needs"
_SAME_GRAPH = "a constant tensor, a Triton kernel or a setting of torch has changed, or its files were removed"
_thread = threading.local()


def install() -> None:
    folder = records.folder_of(_NAME)
    if not folder:
        return
    custom_operators.install()
    codecache = sys.modules["torch._inductor.codecache"]
    builder = sys.modules["torch._inductor.cpp_builder"]
    _count_graphs(sys.modules["torch._inductor.compile_fx"], codecache.FxGraphCache)
    _count_kernels(builder.CppBuilder)
    _keep_processors_apart(codecache)
    if shlex.quote(str(folder)) != str(folder):
        _quote_in_commands(builder, str(folder))
    if hasattr(codecache, "_precompile_header"):
        _precompile_only_for_a_build(codecache)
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
            records.hit(_NAME, os.environ.get(INDUCTOR_VARIABLE))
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
        **custom_operators.declarations(graph),
    }
    return f"{'backward ' if is_backward else ''}graph{where}", facts


def _count_kernels(builder: Any) -> None:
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


def _quote_in_commands(builder: Any, folder: str) -> None:
    """Inductor splits its compiler's command at each space, also at one in the name of the cache's folder."""

    @patch(builder, "run_compile_cmd")
    def run_quoted(command: str, *args: Any, original: Any, **kwargs: Any) -> Any:
        return original(command.replace(f" {folder}", f" {shlex.quote(folder)}"), *args, **kwargs)


def _features() -> str:
    return processor_fingerprint()["processor_features"]


def _keep_processors_apart(codecache: Any) -> None:
    """A kernel is built with `-march=native`, and its key does not say for which processor. Another could crash."""

    @patch(codecache, "write")
    def write_for_this_processor(
        content: Any, extension: str, extra: str = "", *args: Any, original: Any, **kwargs: Any
    ) -> Any:
        key, path = original(content, extension, extra, *args, **kwargs)
        if extension not in ("cpp", "main.cpp"):
            return key, path
        needs = Path(path).with_suffix(_NEEDS)
        if needs.exists() and set(needs.read_text().split()) - set(_features().split()):
            key, path = original(content, extension, extra + _features(), *args, **kwargs)
        _thread.library = Path(path).with_suffix(".so")
        return key, path


def _precompile_only_for_a_build(codecache: Any) -> None:
    """The precompiled header lies outside the cache. It is made before Inductor looks whether a kernel is there."""

    @patch(codecache, "_precompile_header")
    def precompile_if_needed(*args: Any, original: Any, **kwargs: Any) -> Any:
        library = getattr(_thread, "library", None)
        return None if library and library.exists() else original(*args, **kwargs)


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
