"""The file that accelerate starts. It loads this folder under a name that none of the script's modules has."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    del sys.argv[0], sys.path[0]
    spec: Any = importlib.util.spec_from_file_location("accel_runner_rank", Path(__file__).with_name("__init__.py"))
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.exit(importlib.import_module(f"{spec.name}.program").main())
