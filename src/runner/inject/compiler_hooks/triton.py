"""Triton lists a kernel's files by their absolute paths, so it would compile again after a move."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..intercept import patch
from . import records

_NAME = "triton"
_OPTIONS = ("target", "triton_version", "num_warps", "num_stages")


def install() -> None:
    manager = sys.modules["triton.runtime.cache"].FileCacheManager

    def get_moved_group(self: Any, filename: str) -> dict[str, str] | None:
        try:
            paths = json.loads(Path(self.cache_dir, f"__grp__{filename}").read_bytes())["child_paths"]
        except (FileNotFoundError, ValueError, KeyError):
            # Triton compiles it again.
            return None
        # Newer versions store a list of the names.
        named = {name: name for name in paths} if isinstance(paths, list) else paths
        group = {name: Path(self.cache_dir, Path(path).name) for name, path in named.items()}
        if not all(path.exists() for path in group.values()):
            return None
        records.hit(_NAME, self.cache_dir)
        return {name: str(path) for name, path in group.items()}

    @patch(manager, "put_group")
    def put_counted_group(self: Any, filename: str, group: Mapping[str, str], *, original: Any) -> Any:
        def describe() -> records.Description:
            metadata = json.loads(Path(group[filename]).read_bytes())
            return f"kernel {filename.removesuffix('.json')}", {name: str(metadata.get(name)) for name in _OPTIONS}

        records.miss(_NAME, describe, otherwise="its source, its argument types or a constant has changed")
        return original(self, filename, group)

    @patch(manager, "put")
    def put_counted(self: Any, data: Any, filename: str, *args: Any, original: Any, **kwargs: Any) -> Any:
        if filename.endswith((".autotune.json", ".so")):
            records.miss(_NAME, lambda: (filename, {}), otherwise="the sizes, the source or the GPU has changed")
        return original(self, data, filename, *args, **kwargs)

    manager.get_group = get_moved_group
