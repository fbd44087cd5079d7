"""Reading the file of `torch.cuda.memory._dump_snapshot`. It is a pickle, and only its plain data is loaded."""

import pickle
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from runner.errors import Refused

SUFFIXES = (".pickle", ".pkl")
_PICKLE_START = b"\x80"


class Block(msgspec.Struct, gc=False):
    size: int
    state: str
    requested_size: int | None = None
    # Thousands of events share their frames, so these are left as they are.
    frames: Any = None


class Segment(msgspec.Struct, gc=False):
    """Memory that the allocator has from the driver. Its blocks follow each other."""

    address: int
    total_size: int
    blocks: list[Block]
    device: int = 0
    is_expandable: bool = False


class Action(msgspec.Struct, gc=False):
    action: str
    size: int = 0
    addr: int = 0
    frames: Any = None
    # What the driver had free, when the action is "oom".
    device_free: int = 0


class Snapshot(msgspec.Struct):
    # As they were at the end.
    segments: list[Segment]
    # The history of each device, which may begin at any time.
    device_traces: list[list[Action]] = []


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}, and a snapshot holds only plain data")


def is_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix in SUFFIXES or file.read(1) == _PICKLE_START


def read_snapshot(path: Path) -> Snapshot:
    try:
        with path.open("rb") as file:
            data = _PlainData(file).load()
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:
        # A damaged pickle can raise almost any exception.
        raise Refused(f"{path} is no memory snapshot, or is damaged: {str(error) or type(error).__name__}") from error
    try:
        # `torch.cuda.memory_snapshot` gives the segments alone.
        return msgspec.convert({"segments": data} if isinstance(data, list) else data, Snapshot)
    except msgspec.ValidationError as error:
        raise Refused(f"{path} is no memory snapshot: {error}") from error
