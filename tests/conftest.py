import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings
from support import Shell, skip_or_fail

USUAL_THRESHOLDS = gc.get_threshold()

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """An export makes millions of objects, and Python would look through them for cycles again and again."""
    gc.set_threshold(*((100_000,) if item.get_closest_marker("slow") else USUAL_THRESHOLDS))


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture(scope="module")
def module_shell(tmp_path_factory):
    return Shell(tmp_path_factory.mktemp("shared"))


@pytest.fixture(scope="session")
def reference_data():
    folder = Path(os.environ.get("RUNNER_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not folder.is_dir():
        skip_or_fail(f"no reference data in {folder}; RUNNER_TEST_DATA names another folder")
    return folder


@pytest.fixture
def without_gradients():
    import torch

    with torch.no_grad():
        yield
