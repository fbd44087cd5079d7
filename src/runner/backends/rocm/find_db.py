"""MIOpen's find-db for a GPU and a release: its name, its `key=result` lines, and the settings that defeat it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

USER_DB_VARIABLE = "MIOPEN_USER_DB_PATH"
KERNELS_VARIABLE = "MIOPEN_CUSTOM_CACHE_DIR"
FIND_MODE_VARIABLE = "MIOPEN_FIND_MODE"
# MIOpen reads the whole file again whenever it stores a result. At this size that takes about a fifth of a second.
SLOW_FROM_LINES = 100_000
# For these, newer releases put twice torch's compute units into the find-db's name, in hex.
_DOUBLED_ARCHS = ("gfx1100", "gfx1102", "gfx1151", "gfx1200", "gfx1201")
_FIRST_WITH_VERSION_FOLDER = (3, 5, 2)
_GPU_NAME = re.compile(r"(gfx(?:1\d\d[0-9a-f]|\d[0-9a-f]{2}))(?:_(\d+)|([0-9a-f]+))")
_OFF = {"", "0", "off", "no", "false", "disable", "disabled"}
_DEFEATING_SWITCHES = {
    "MIOPEN_DISABLE_CACHE": "keeps no compiled kernels",
    "MIOPEN_DEBUG_DISABLE_FIND_DB": "neither reads nor writes search results",
    "MIOPEN_DEBUG_DISABLE_USER_DB": "neither reads nor writes the user's databases",
    "MIOPEN_DEBUG_FORCE_IMMED_MODE_FALLBACK": "ignores search results",
}


def read_keys(path: Path, max_bytes: int = -1) -> set[str]:
    """The problems in a find-db, or in a list of bare keys such as conv_problems.txt."""
    with path.open("rb") as file:
        raw = file.read(max_bytes)
    keys = set()
    for line in raw.decode(json.detect_encoding(raw), errors="replace").splitlines():
        key, equals, result = line.strip().partition("=")
        if key[:1].isdigit() and "x" in key and (result or not equals):
            keys.add(key.rstrip())
    return keys


def remove_time_stamps(folder: Path) -> None:
    """A `.time` file holds the machine's uptime at MIOpen's last write.

    After a reboot, or on another machine, that time lies in the future, and MIOpen then reads the whole database at
    every look-up. A missing stamp does no harm.
    """
    for stamp in folder.glob("*.txt.time"):
        stamp.unlink(missing_ok=True)


@dataclass(frozen=True)
class MiopenTarget:
    """MIOpen uses only results that were found for the same GPU by the same release."""

    arch: str
    compute_units: int
    version: tuple[int, ...]
    xnack: bool = False
    # The files that a probe convolution left, if it left any. Without them, every known name is accepted.
    find_db_name: str | None = None
    kernel_db_name: str | None = None

    @classmethod
    def of(cls, torch: Any, device: Any) -> "MiopenTarget":
        gpu = torch.cuda.get_device_properties(device)
        arch, *features = gpu.gcnArchName.split(":")
        return cls(arch, gpu.multi_processor_count, miopen_version(torch), xnack="xnack+" in features)

    @property
    def gpu(self) -> str:
        """The name that every release before July 2026 uses."""
        if self.compute_units <= 64:
            return self._with_xnack(f"{self.arch}_{self.compute_units}")
        return self._with_xnack(f"{self.arch}{self.compute_units:x}")

    @property
    def gpu_names(self) -> list[str]:
        if self.arch in _DOUBLED_ARCHS:
            return [self.gpu, self._with_xnack(f"{self.arch}{2 * self.compute_units:x}")]
        return [self.gpu]

    def file_stem(self, gpu: str | None = None) -> str:
        """A find-db's name up to the build tag. Our own files for this target start with it too."""
        return f"{gpu or self.gpu}.HIP.{'_'.join(map(str, self.version))}"

    def newest_find_db(self, folder: Path) -> Path | None:
        """Two builds of one release keep two files, and the one in use was most likely written last."""
        if self.find_db_name:
            return folder / self.find_db_name if (folder / self.find_db_name).is_file() else None
        stems = [self.file_stem(gpu) for gpu in self.gpu_names]
        paths = [path for stem in stems for tag in ("", "[_.-]*") for path in folder.glob(f"{stem}{tag}.ufdb.txt")]
        return max(paths, key=lambda path: path.stat().st_mtime_ns, default=None)

    def kernel_dbs(self, folder: Path) -> list[Path]:
        names = [self.kernel_db_name] if self.kernel_db_name else [f"{gpu}.ukdb" for gpu in self.gpu_names]
        return sorted(path for name in names for path in folder.rglob(name))

    def _with_xnack(self, name: str) -> str:
        return f"{name}_xnack" if self.xnack else name


def miopen_version(torch: Any) -> tuple[int, ...]:
    # On ROCm, torch reports MIOpen's version as cuDNN's, with three digits for each part.
    number = torch.backends.cudnn.version() or 0
    return (number // 10**6, number // 1000 % 1000, number % 1000)


def miopen_version_text(torch: Any) -> str:
    return ".".join(map(str, miopen_version(torch)))


def parse_gpu_name(file_name: str) -> tuple[str, int] | None:
    """The architecture and the compute units in a name such as `gfx1030_36.HIP.fdb.txt` or `gfx90a68.ukdb`."""
    found = _GPU_NAME.match(file_name)
    if not found:
        return None
    return found[1], int(found[2]) if found[2] else int(found[3], 16)


def release_of(find_db_name: str) -> str:
    """`3.5.0.abc` for `gfx1100_48.HIP.3_5_0_abc.ufdb.txt`; empty for another kind of name."""
    found = re.search(r"\.HIP\.(\d+_\d+_\d+[^/]*)\.ufdb\.txt$", find_db_name)
    return found[1].replace("_", ".", 3) if found else ""


def version_of(release: str) -> str:
    """`3.5.0` for `3.5.0.abc`; empty for a name that is no release."""
    found = re.match(r"\d+\.\d+\.\d+", release)
    return found[0] if found else ""


def adds_version_folder(release: str) -> bool:
    """Whether this release puts its kernels into a subfolder of `MIOPEN_CUSTOM_CACHE_DIR`."""
    version = version_of(release)
    return bool(version) and tuple(map(int, version.split("."))) >= _FIRST_WITH_VERSION_FOLDER


def defeating_variables(environ: Mapping[str, str]) -> list[str]:
    """A sentence for each variable under which warming would not help."""
    found = []
    mode = environ.get(FIND_MODE_VARIABLE, "")
    if mode.upper() in ("FAST", "2"):
        found.append(f"{FIND_MODE_VARIABLE}={mode} writes no search results")
    if mode.upper() in ("NORMAL", "1"):
        found.append(f"{FIND_MODE_VARIABLE}={mode} searches again in every process")
    enforce = environ.get("MIOPEN_FIND_ENFORCE", "")
    if enforce.upper() not in ("", "0", "1", "NONE"):
        found.append(f"MIOPEN_FIND_ENFORCE={enforce} overrides the stored search results")
    for name, effect in _DEFEATING_SWITCHES.items():
        if environ.get(name, "").lower() not in _OFF:
            found.append(f"{name}={environ[name]} {effect}")
    return found


def defeating_flags(torch: Any) -> list[str]:
    """The same for torch's flags. What they mean for MIOpen changed in torch 2.7 and again in 2.9."""
    cudnn, version = torch.backends.cudnn, major_minor(torch.__version__)
    found = []
    if not cudnn.enabled:
        found.append("torch.backends.cudnn.enabled is off, so MIOpen is not used")
    if version < (2, 7):
        if not cudnn.benchmark:
            found.append("torch.backends.cudnn.benchmark is off, so torch 2.6 keeps no search results")
        return found
    if cudnn.benchmark:
        found.append("torch.backends.cudnn.benchmark searches again in every process")
    if version < (2, 9):
        if cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
            found.append("torch.backends.cudnn.deterministic keeps no search results in torch 2.7 and 2.8")
    elif torch.backends.miopen.immediate:
        found.append("torch.backends.miopen.immediate writes no search results")
    return found


def major_minor(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])
