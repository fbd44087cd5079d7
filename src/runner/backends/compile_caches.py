"""The caches of libraries that compile on first use. `inject/compiler_hooks/` has the hooks that some need."""

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ..errors import Refused
from ..formats.files import read_versioned_json, write_json
from .kernel_cache import KernelCache, ProgramSetup

# The paths of entries. They are strict, since a folder with such a name may be a checkout of the library.
_NOTE = r"\.compiled/[0-9a-f]{32}/"
_TRITON_ENTRY = r"([A-Z2-7]{52}|[0-9a-f]{64})/"
_INDUCTOR_ENTRY = rf"(\w\w|fxgraph/\w\w|aotautograd|locks)/([a-z2-7]{{52}}|[0-9a-f]{{64}})\b|triton/\d+/{_TRITON_ENTRY}"
_DEEP_GEMM_ENTRY = r"cache/kernel\.[^/]+\.[0-9a-f]{32}/"
_SGLANG_ENTRY = r"jit/[^/]+/[^/]+/build-[0-9a-f]{16}/"
_NUMBA_ENTRY = r"[^/]+\.[0-9a-f]{32}\.nbc$|([^/]+_[0-9a-f]{40}/)?[^/]+\.py\d+(?=[.\d]*\.nb[ic]$)"
_EXTENSION_ENTRY = r"stored-builds/[0-9a-f]{32}/[0-9a-f]{16}/"
_DEVICE_CODE = r".*\.(so|cubin|hsaco)"


def _is_inductors_default(folder: Path) -> bool:
    """Inductor writes its default into the environment, which every process that it starts then inherits."""
    return folder.name.startswith("torchinductor_") and folder.parent == Path(tempfile.gettempdir())


INDUCTOR = KernelCache(
    "inductor",
    "TORCHINDUCTOR_CACHE_DIR",
    defeating_values={"TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1", "TORCHINDUCTOR_FX_GRAPH_CACHE": "0"},
    compiled_pattern=rf"fxgraph/.*/\w+|{_DEVICE_CODE}",
    cache_dir_comes_first=True,
    is_default_folder=_is_inductors_default,
    entry_pattern=f"{_NOTE}|{_INDUCTOR_ENTRY}",
    marks=("fxgraph/*/*", "aotautograd/*", f"??/c{'?' * 51}.*"),
)
TRITON = KernelCache(
    "triton",
    "TRITON_CACHE_DIR",
    switches={"TRITON_CACHE_AUTOTUNING": "1"},
    defeating_values={"TRITON_ALWAYS_COMPILE": "1"},
    compiled_pattern=rf".*\.autotune\.json|{_DEVICE_CODE}",
    cache_dir_comes_first=True,
    entry_pattern=f"{_NOTE}|{_TRITON_ENTRY}",
    marks=("*/__grp__*.json",),
    names_its_hardware=True,
)
CPP_EXTENSION = KernelCache(
    "cpp_extension",
    "TORCH_EXTENSIONS_DIR",
    compiled_pattern=r".*\.so",
    entry_pattern=f"{_NOTE}|{_EXTENSION_ENTRY}",
    marks=("build.ninja", "*/build.ninja", "py*/*/build.ninja", "stored-builds"),
    names_its_hardware=True,
)
_NUMBA = KernelCache(
    "numba",
    "NUMBA_CACHE_DIR",
    compiled_pattern=r".*\.nbc",
    entry_pattern=f"{_NOTE}|{_NUMBA_ENTRY}",
    marks=("*.nb[ic]", "*_" + "?" * 40 + "/*.nbi"),
    names_its_hardware=True,
)
_CUDA_JIT = KernelCache(
    "cuda_jit",
    "CUDA_CACHE_PATH",
    defeating_values={"CUDA_CACHE_DISABLE": "1"},
    compiled_pattern=r"./.*",
    entry_pattern=r"[0-9a-f]/[0-9a-f]/[0-9a-f]+$",
)
_VLLM = KernelCache(
    "vllm",
    "VLLM_CACHE_ROOT",
    defeating_values={"VLLM_DISABLE_COMPILE_CACHE": "1"},
    compiled_pattern=rf".*/(artifact_[^/]*|vllm_compile_cache\.py|rank_\w+/model)|{_DEVICE_CODE}",
    entry_pattern=r"torch_compile_cache/(torch_aot_compile/)?[0-9a-f]{10,}/",
    marks=("torch_compile_cache",),
)
_SGLANG = KernelCache(
    "sglang",
    "SGLANG_CACHE_DIR",
    # Their defaults do not follow that variable in every release.
    switches={"SGLANG_JIT_CACHE_DIR": "{folder}/jit", "SGLANG_DG_CACHE_DIR": "{folder}/deep_gemm"},
    compiled_pattern=_DEVICE_CODE,
    entry_pattern=f"inductor/({_INDUCTOR_ENTRY})|triton/{_TRITON_ENTRY}|deep_gemm/{_DEEP_GEMM_ENTRY}|{_SGLANG_ENTRY}",
)
_FLASHINFER = KernelCache(
    "flashinfer",
    "FLASHINFER_WORKSPACE_BASE",
    compiled_pattern=_DEVICE_CODE,
    entry_pattern=r"\.cache/flashinfer/.*/cached_ops/[^/]+/",
)
_DEEP_GEMM = KernelCache(
    "deep_gemm",
    "DG_JIT_CACHE_DIR",
    compiled_pattern=_DEVICE_CODE,
    entry_pattern=_DEEP_GEMM_ENTRY,
    marks=("cache/kernel.*/kernel.cu",),
)
_AITER = KernelCache(
    "aiter",
    "AITER_JIT_DIR",
    compiled_pattern=rf"[^/]+/([^/]+\.so|templates/{_DEVICE_CODE})",
    entry_pattern=r"\d[^/]*/((templates/)?build/[^/]+/|\w+\.so$)",
)

_TUNABLE_OP_SWITCH = "PYTORCH_TUNABLEOP_ENABLED"
_TUNABLE_OP_RESULTS = "tunableop_results*.csv"


class _TunableOpCache(KernelCache):
    """It is off by default. The user turns it on for the warm run."""

    def prepare_program(self, chosen: Path | None, setup: ProgramSetup) -> None:
        folder = self.store(chosen, None).root / self.part
        has_results = any(folder.glob(_TUNABLE_OP_RESULTS))
        if os.environ.get(self.variable) and setup.purpose != "check":
            setup.users_variables[self.part] = self.variable
        elif has_results or (setup.purpose != "exec" and os.environ.get(_TUNABLE_OP_SWITCH) == "1"):
            folder = setup.folders[self.part] = setup.writable(folder)
            folder.mkdir(parents=True, exist_ok=True)
            setup.variables.update(self._variables(folder))
            setup.holds_kernels = setup.holds_kernels or has_results

    def list_compiled(self, folder: Path) -> set[str]:
        lines = (line for path in folder.glob(_TUNABLE_OP_RESULTS) for line in path.read_text().splitlines())
        return {" ".join(line.split(",")[:2]) for line in lines if line and not line.startswith("Validator")}

    def _variables(self, folder: Path) -> dict[str, str]:
        # torch adds the device's number to the name.
        variables = {self.variable: str(folder / "tunableop_results.csv")}
        if _TUNABLE_OP_SWITCH not in os.environ:
            # A program that did not ask for tuning uses the results, and never stops to tune a new size.
            variables[_TUNABLE_OP_SWITCH] = "1"
            variables["PYTORCH_TUNABLEOP_TUNING"] = os.environ.get("PYTORCH_TUNABLEOP_TUNING", "0")
        return variables


_TUNABLE_OP = _TunableOpCache("tunableop", "PYTORCH_TUNABLEOP_FILENAME", entry_pattern=r"tunableop_results\d*\.csv$")
_LIBRARIES = (INDUCTOR, TRITON, CPP_EXTENSION, _NUMBA, _TUNABLE_OP, _CUDA_JIT)
COMPILE_CACHES = {cache.part: cache for cache in (*_LIBRARIES, _VLLM, _SGLANG, _FLASHINFER, _DEEP_GEMM, _AITER)}

# In the folder of a cache that a job's `warm.caches` names.
DESCRIPTION_FILE, _FORMAT = ".accel-runner-cache.json", 1
VARIABLE_NAME = r"[A-Za-z_][A-Za-z0-9_]*"


def describe_users_caches(root: Path, variables: Mapping[str, str]) -> None:
    for name, variable in variables.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        write_json(root / name / DESCRIPTION_FILE, {"format": _FORMAT, "variable": variable})


def users_caches(root: Path) -> dict[str, KernelCache]:
    caches = {}
    for path in sorted(root.glob(f"*/{DESCRIPTION_FILE}")):
        variable = read_versioned_json(path, _FORMAT).get("variable")
        if not isinstance(variable, str) or not re.fullmatch(VARIABLE_NAME, variable):
            raise Refused(f"{path} names no environment variable")
        caches[path.parent.name] = KernelCache(path.parent.name, variable)
    return caches
