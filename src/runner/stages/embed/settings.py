"""An embed job's settings, and what can be said of it without running it."""

import glob
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from runner.backends.cache_folder import default_cache_dir
from runner.backends.rocm.backend import kernels_folder, user_db_folder
from runner.display.numbers import count
from runner.errors import Refused
from runner.formats.files import absolute, files_under, overlaps, writable_target
from runner.formats.run_record import RECORD_FILE, read_result
from runner.stages.embed.header.encoding import array_names
from runner.stages.embed.result import EmbedResult
from runner.stages.job import Job
from runner.workload.settings import DeviceSettings

DEFAULT_OUTPUTS = {"header": "cache_data.h", "bundle": "bundle.tar.gz"}
_READ_BY = {
    "header": ("format", "strip_platform", "append", "raw", "on_conflict", "check"),
    "bundle": ("force", "device"),
    "restore": ("force", "on_conflict", "device"),
    "inspect": (),
}


@dataclass(frozen=True)
class EmbedSettings:
    task: Literal["header", "bundle", "restore", "inspect"] = "header"
    # Files, folders or globs.
    inputs: str | list[str] = field(default_factory=list)
    # A header or bundle goes into the run's directory if this is not given, and a restore to warm's default folders.
    output: str | None = None
    format: Literal["string", "vector", "array", "incbin"] = "string"
    # Take the device out of a dump's layout categories, so that any GPU finds them.
    strip_platform: bool = True
    # Keep what else the header holds.
    append: bool = True
    # Embed any file as it is.
    raw: bool = False
    # Which value wins where two devices disagree. In a restore the cache's own wins, unless this is `last`.
    on_conflict: Literal["error", "first", "last"] = "error"
    # Write nothing, and fail if the header is out of date.
    check: bool = False
    # Bundle or restore whatever the fingerprints say. A restore then looks for no device.
    force: bool = False

    def __post_init__(self) -> None:
        if self.output == "":
            raise ValueError("output is empty; give a path, or null for the default")
        if self.check and self.task == "header" and not self.output:
            raise ValueError("check needs the header to check, as embed.output")

    @property
    def patterns(self) -> list[str]:
        return [self.inputs] if isinstance(self.inputs, str) else self.inputs

    def paths(self) -> list[Path]:
        """A pattern that matches nothing stays as it is, to be reported as absent."""
        found = []
        for pattern in self.patterns:
            path = absolute(pattern)
            # Brackets in a folder that exists are part of its name.
            base = next(folder for folder in (path, *path.parents) if folder.exists())
            wild = Path(glob.escape(str(base)), path.relative_to(base))
            matches = glob.glob(str(wild), recursive=True)  # noqa: PTH207
            found += sorted(map(absolute, matches)) or [path]
        return list(dict.fromkeys(found))

    def header_inputs(self) -> list[Path]:
        """A folder stands for its dumps, or with `raw` for all its files but the output."""
        files, output = [], absolute(self.output or "")
        for path in self.paths():
            if not path.is_dir():
                files.append(path)
                continue
            inside = [file for file in files_under(path) if self.raw or file.suffix == ".cache"]
            if not inside:
                raise Refused(f"embed.inputs: {path} holds no {'file' if self.raw else '.cache file'}")
            files += [file for file in inside if not _belongs_to(file, output) or _is_data(file, output)]
        if output.resolve() in (file.resolve() for file in files):
            raise Refused(f"embed.output would overwrite the input {output}")
        return list(dict.fromkeys(files))


def with_companions(path: Path) -> list[Path]:
    """A warm run stands for its cache, and MIOpen's results are of little use without its kernels."""
    if (path / RECORD_FILE).is_file():
        cache = (read_result(path) or {}).get("cache_dir")
        if not cache or not Path(cache).exists():
            raise Refused(f"embed.inputs: the run {path} left no cache, or that is gone")
        path = Path(cache)
    return [path, kernels_folder()] if path == user_db_folder() and kernels_folder().is_dir() else [path]


def _is_data(file: Path, header: Path) -> bool:
    """Whether the output lies among the inputs and is no header, so that writing it would lose an input."""
    if file != header or re.fullmatch(r"\.(h|hh|hpp|hxx|inc|inl|c|cc|cpp)", file.suffix):
        return False
    with file.open("rb") as content:
        opening = content.read(4096)
    return bool(opening) and b"#include" not in opening


def _belongs_to(file: Path, header: Path) -> bool:
    return file == header or (str(file).startswith(f"{header}.") and file.suffix == ".bin")


@dataclass(frozen=True, kw_only=True)
class EmbedJob(Job):
    result_type = EmbedResult
    run_files = tuple(DEFAULT_OUTPUTS.values())

    device: DeviceSettings = field(default_factory=DeviceSettings)
    embed: EmbedSettings = field(default_factory=EmbedSettings)

    def describe(self) -> list[str]:
        settings = self.embed
        if not settings.patterns or not all(settings.patterns):
            raise Refused("embed.inputs is needed: files, folders or globs")
        if settings.task in DEFAULT_OUTPUTS and (output := self.output_file()):
            if output.is_dir():
                raise Refused(f"embed.output: {output} is a folder; name the {settings.task}'s file")
            writable_target(output)
        if settings.task == "header":
            arrays = count(len(array_names(settings.header_inputs())), "array")
            verb = "check" if settings.check else "write"
            where = settings.output or "the run's directory"
            return [f"{verb} {arrays} as {settings.format} in {where}"]
        return [f"{settings.task} {path}" for path in settings.paths()]

    def input_files(self) -> dict[str, Path]:
        paths = self.embed.paths()
        if self.embed.task == "bundle":
            paths = [folder for path in paths for folder in with_companions(path)]
        elif self.embed.task == "header" and self.embed.check:
            # What a check reads is an input too. An absent header is the check's to find.
            header = absolute(self.embed.output or "")
            paths += sorted(file for file in header.parent.glob("*") if _belongs_to(file, header))
        return {f"embed.inputs.{index}" if len(paths) > 1 else "embed.inputs": path for index, path in enumerate(paths)}

    def output_file(self) -> Path | None:
        return absolute(self.embed.output) if self.embed.output else None

    def own_files(self) -> tuple[str, ...]:
        default = DEFAULT_OUTPUTS.get(self.embed.task)
        return (default,) if default and not self.embed.output else ()

    def may_write(self, path: Path) -> bool:
        default = default_cache_dir() if self.embed.task == "restore" else None
        output = self.output_file() or default
        return output is not None and overlaps(path, output)

    def why_unread(self, key: str) -> str | None:
        name = key.removeprefix("embed.").partition(".")[0]
        if name not in _READ_BY[self.embed.task] and any(name in names for names in _READ_BY.values()):
            return f"the task '{self.embed.task}' does not read it"
        return "raw files are not parsed" if self.embed.raw and name in ("strip_platform", "on_conflict") else None

    def environment(self) -> dict[str, str | None]:
        return self.device.env
