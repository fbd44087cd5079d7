"""A warm job's settings, and what can be said of it without torch."""

import math
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, get_args

from runner.backends.cache_folder import PACKAGES, default_cache_dir, mark_in_use
from runner.backends.compile_caches import INDUCTOR, VARIABLE_NAME
from runner.backends.registry import BACKENDS, KERNEL_CACHES
from runner.backends.rocm.backend import own_folders
from runner.backends.rocm.exec_files import MISSES_FILE
from runner.display.numbers import count, duration
from runner.errors import Refused
from runner.formats.files import absolute, ensure_writable, overlaps
from runner.formats.typed import Count, require_splittable
from runner.packages.engines.registry import ENGINE_NAMES
from runner.stages.job import NOT_READ_YET, Job
from runner.stages.warm.networks.shapes import Plan, listed_problems, make_plans
from runner.stages.warm.result import PROBLEMS_FILE, SHAPES_FILE, WarmResult
from runner.workload.settings import DeviceSettings, GridSettings, ModelSettings

# What a MinerU user on a Radeon 7900 XTX reports for each new detector shape.
_ROCM_SEARCH_S = 1.0
# Below this, a package is not worth its memory and its first call.
_MIN_SPEEDUP = 1.05
EngineName: Any = Literal[ENGINE_NAMES]
Precision = Literal["keep", "fp16", "bf16", "int8"]
PRECISIONS: tuple[str, ...] = get_args(Precision)
_MAX_SHARDS = 10_000
_MAX_BUCKETS = 1000
_FRESH_CACHE = "fresh_cache"
_FOR_RECORDING = ("warm.script", "warm.args", "warm.budget_s")
_NOT_FOR_PROGRAMS = ("model", "shape_grid", "warm.shard", "warm.buckets", "warm.compile", "device.arch")


@dataclass(frozen=True)
class CompileSettings:
    """How the program calls `torch.compile`. All of it is part of the cache's key."""

    # These five are `torch.compile`'s arguments in the program.
    backend: str = "inductor"
    mode: str | None = None
    dynamic: bool | None = True
    fullgraph: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    # What the program calls the module under.
    grad_mode: Literal["no_grad", "inference_mode"] = "no_grad"
    # The program's `torch._dynamo.config.recompile_limit`.
    recompile_limit: Count = 8
    # The program's `torch._dynamo.config.specialize_float`.
    specialize_float: bool = False

    def arguments(self) -> dict[str, Any]:
        return self._changed("backend", "mode", "dynamic", "fullgraph", "options")

    def dynamo_config(self) -> dict[str, Any]:
        """What the program sets in `torch._dynamo.config`."""
        return self._changed("recompile_limit", "specialize_float")

    def _changed(self, *names: str) -> dict[str, Any]:
        torch_defaults = CompileSettings(dynamic=None)
        return {name: getattr(self, name) for name in names if getattr(self, name) != getattr(torch_defaults, name)}


@dataclass(frozen=True)
class WarmSettings:
    # `auto` is eager on ROCm, Ascend and XPU, and aot elsewhere. `program` is for `warm.script`.
    mode: Literal["auto", "eager", "aot", "compile", "coverage", "program"] = "auto"
    # Which engines may build a package. If not given: all that are installed for a program, else Inductor.
    engines: list[EngineName] | None = None
    # MIOpen's own folders for an eager pass on ROCm if not given, else a folder under $XDG_CACHE_HOME/accel-runner.
    cache_dir: str | None = None
    # Use an empty cache inside the run's directory, for timing.
    fresh: bool = False
    # Build nothing, and fail if anything is missing.
    check: bool = False
    # Start no shape or build that would end later than this after the first. Set-up and the closing check are extra.
    budget_s: float | None = None
    # Take one part of the plan, counted from 0.
    shard: int = 0
    shards: Count = 1
    # For an axis: the number of sizes to pad to.
    buckets: dict[str, int] = field(default_factory=dict)
    compile: CompileSettings = field(default_factory=CompileSettings)
    # The program to record or to warm: a Python file, a command or a module's name.
    script: str | None = None
    # Its arguments, split as a shell would. What follows `--` on the command line goes here.
    args: str = ""
    # Whether `job=warm_program` also runs the whole program without and with `exec`, and compares what it prints.
    compare: bool = False
    # What a package must reach to be kept, if not 1.05. With 0, the fastest valid one is kept even if eager is faster.
    min_speedup: float | None = None
    # The lowest precision that a program's packages may compute in. Any but `keep` changes the results a little.
    precision: Precision = "keep"
    # Whether a program's decoders may use speculative decoding, where it is measured to pay.
    speculate: bool = True
    # More caches of a program: for each one's name, the environment variable that names its folder.
    caches: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_splittable(self.args)
        if not 0 <= self.shard < self.shards <= _MAX_SHARDS:
            raise ValueError(f"shard must be from 0 to {self.shards - 1}, and warm.shards at most {_MAX_SHARDS:,}")
        if self.budget_s is not None and self.budget_s <= 0:
            raise ValueError(f"budget_s must be above 0, not {self.budget_s:g}")
        if self.budget_s and self.check and self.mode != "program":
            raise ValueError("budget_s would leave part of warm.check undone: set one of them")
        if not all(1 <= number <= _MAX_BUCKETS for number in self.buckets.values()):
            raise ValueError(f"buckets must give an axis from 1 to {_MAX_BUCKETS:,} sizes")
        if self.fresh and self.check:
            raise ValueError("check would find nothing in the empty cache of warm.fresh: set one of them")
        if self.min_speedup is not None and not 0 <= self.min_speedup < math.inf:
            raise ValueError(f"min_speedup must be 0 or more, not {self.min_speedup:g}")
        if self.engines == []:
            raise ValueError(f"engines is empty; name one or more of {', '.join(ENGINE_NAMES)}")
        if self.mode == "program" and not self.script:
            raise ValueError("script is needed for warm.mode=program")
        if self.cache_dir == "":
            raise ValueError("cache_dir is empty; give a folder, or null for the default")
        known = {cache.variable: name for name, cache in KERNEL_CACHES.items()}
        for name, variable in self.caches.items():
            if name in KERNEL_CACHES or name == PACKAGES or not re.fullmatch(r"\w[\w-]{0,63}", name):
                raise ValueError(f"caches cannot have the name '{name}': take a new one, of letters, digits and _")
            if not re.fullmatch(VARIABLE_NAME, variable):
                raise ValueError(f"caches.{name} must be the name of an environment variable, not '{variable}'")
            if known.setdefault(variable, name) != name:
                raise ValueError(f"caches.{name} names {variable}, which the cache '{known[variable]}' has already")

    def script_file(self) -> Path | None:
        """None if there is no script, or if it is a command's or a module's name."""
        is_file = self.script and ("/" in self.script or self.script.endswith(".py") or absolute(self.script).is_file())
        return absolute(self.script) if self.script and is_file else None

    def needed_speedup(self) -> float:
        """A job that names no engines asks for Inductor's package, fast or not."""
        if self.min_speedup is not None:
            return self.min_speedup
        return _MIN_SPEEDUP if self.engines or self.script else 0.0

    def command(self) -> list[str]:
        return [*self._program(), *shlex.split(self.args)]

    def typed_command(self) -> list[str]:
        """The same in the short words that a user would type."""
        *start, last = self._program()
        start = ["python" if word == sys.executable else word for word in start]
        script = str(self.script)
        if not start and self.script_file() and "/" not in script:
            script = f"./{script}"
        return [*start, last if script.startswith("~") else script, *shlex.split(self.args)]

    def _program(self) -> list[str]:
        if file := self.script_file():
            if file.suffix != ".py" and os.access(file, os.X_OK):
                return [str(file)]
            return ["bash" if file.suffix in (".sh", ".bash") else sys.executable, str(file)]
        beside_python = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
        if command := shutil.which(str(self.script), path=beside_python):
            return [command]
        package = str(self.script).partition(".")[0]
        is_here = absolute(f"{package}.py").exists() or absolute(package).is_dir()
        if not package.isidentifier() or not (is_here or find_spec(package)):
            raise Refused(f"warm.script: '{self.script}' is no file, command or module")
        return [sys.executable, "-m", str(self.script)]


@dataclass(frozen=True, kw_only=True)
class WarmJob(Job):
    result_type = WarmResult
    run_files = (SHAPES_FILE, PROBLEMS_FILE, MISSES_FILE, _FRESH_CACHE)

    device: DeviceSettings = field(default_factory=DeviceSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    shape_grid: GridSettings = field(default_factory=GridSettings)
    warm: WarmSettings = field(default_factory=WarmSettings)

    @property
    def needs_its_config(self) -> bool:
        """A Hugging Face model's inputs are known only once the child has read its config."""
        return self.model.is_transformer and not self.model.networks and not listed_problems(self.shape_grid)

    @property
    def passes_on_input(self) -> bool:
        return bool(self.warm.script)

    def plans(self) -> list[Plan]:
        plans = make_plans(self.model, self.shape_grid, self.warm.buckets)
        if plans[0].is_replay and self.warm.mode in ("aot", "compile"):
            raise Refused(f"warm.mode={self.warm.mode} needs a model, and shape_grid.file lists only convolutions")
        return plans

    def describe(self) -> list[str]:
        if self.warm.mode == "program":
            runs = "The program runs once."
            if self.warm.compare:
                runs = "The program runs three times, as warm.compare asks: to record it, then without and with exec."
            server = "If it is a server, send it some requests; warm.budget_s ends the recording."
            return [f"warm {shlex.join(self.warm.command())}", runs, server]
        if self.warm.script:
            return [f"record {shlex.join(self.warm.command())}"]
        part = f", shard {self.warm.shard} of {self.warm.shards}" if self.warm.shards > 1 else ""
        lines = [f"warm.mode={self.warm.mode} on device {self.device.backend}{part}"]
        if self.needs_its_config or (self.shape_grid.file and not absolute(self.shape_grid.file).exists()):
            source = self.shape_grid.file or self.model.id or "model.config"
            return [*lines, f"{NOT_READ_YET}{source}. The plan follows from it, and the job may still refuse it"]
        plans = self.plans()
        for plan in plans:
            lines += [plan.describe(), *plan.left_out]
        backend = BACKENDS.get(self.device.backend)
        if backend and backend.keeps_find_db and self.warm.mode in ("auto", "eager") and not self.warm.check:
            shapes = sum(len(plan) for plan in plans) // self.warm.shards
            needed = duration(shapes * _ROCM_SEARCH_S)
            lines.append(f"about {needed} for {count(shapes, 'new shape')}, at a second each")
        return lines

    def input_files(self) -> dict[str, Path]:
        if self.warm.script:
            return {"warm.script": file} if (file := self.warm.script_file()) else {}
        listed = {"shape_grid.file": absolute(self.shape_grid.file)} if self.shape_grid.file else {}
        return {**self.model.input_files(), **listed}

    def why_unread(self, key: str) -> str | None:
        if self.warm.mode == "program":
            return "the program decides that" if key.startswith(_NOT_FOR_PROGRAMS) else None
        if self.warm.script:
            is_unread = key.startswith(("shape_grid", "warm.")) and key not in _FOR_RECORDING
            return "recording does not read it" if is_unread else None
        if key in ("warm.args", "warm.compare", "warm.speculate") or key.startswith("warm.caches"):
            return "it is for a warm.script"
        if key == "warm.precision":
            return "its error is measured on a program's real calls, so it is for job=warm_program"
        if key == "warm.min_speedup" and self.warm.mode not in ("auto", "aot"):
            return "it is for packages"
        if key.startswith("warm.compile") and self.warm.mode != "compile":
            return "only warm.mode=compile reads it"
        used = {axis for network in self.model.networks.values() for axis in network.axes}
        used |= {"batch", "height", "width", "sequence"} if self.model.is_transformer and not used else set()
        axis = re.fullmatch(r"shape_grid\.(?:axes\.(\w+)|(batch))(\..*)?", key)
        if axis and (axis[1] or axis[2]) not in used:
            return f"no network has an axis '{axis[1] or axis[2]}'"
        sides = (used & {"height", "width"}) - set(self.shape_grid.axes)
        if key in ("shape_grid.min_side", "shape_grid.max_side") and not sides:
            return "no network takes its height or width from it"
        if key == "warm.cache_dir" and self.warm.fresh:
            return "warm.fresh uses a cache inside the run's directory"
        if key == "device.arch" and self.warm.mode != "coverage":
            return "only warm.mode=coverage reads it"
        return None

    def environment(self) -> dict[str, str | None]:
        return self.device.env

    def may_write(self, path: Path) -> bool:
        if self.warm.cache_dir:
            return overlaps(path, absolute(self.warm.cache_dir))
        return any(overlaps(path, folder) for folder in (default_cache_dir(), *own_folders().values()))

    def open_packages_folder(self, run_dir: Path, result: WarmResult) -> Path:
        cache_dir = self.chosen_cache_dir(run_dir) or default_cache_dir()
        result.cache_dir = str(cache_dir)
        result.cache_folders = [str(cache_dir)]
        if not self.warm.check:
            ensure_writable(cache_dir / PACKAGES, "the cache; warm.cache_dir chooses another")
        mark_in_use(cache_dir)
        if self.warm.fresh:
            os.environ[INDUCTOR.variable] = str(cache_dir / INDUCTOR.part)
        return cache_dir / PACKAGES

    def chosen_cache_dir(self, run_dir: Path) -> Path | None:
        if self.warm.fresh:
            return run_dir / _FRESH_CACHE
        return absolute(self.warm.cache_dir) if self.warm.cache_dir else None
