"""Noticing writes into weights that an engine has copied.

torch clears a storage's copy-on-write flag whenever something gets write access to its memory: an operator, `.data`,
NumPy, DLPack or `data_ptr`. So we set the flag, and look at it before each call. An array or an address that was taken
earlier has its access already. Where there may be one, or where the flag cannot be set, the bytes are compared.
"""

import ctypes
import functools
import gc
import mmap
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import torch

from ...errors import CacheMismatch
from ..weights import checksum
from .watch import Values, address_of

# Comparing this much takes well under a millisecond.
_CHEAP_BYTES = 2**20
_MAX_COMPARED_BYTES = 64 * 2**20
_has_flag: Any = torch._C._is_cow_tensor  # type: ignore[attr-defined]
# Two packages may use one weight. The second must notice that the first has set the flag again.
_COUNTER = "accel_runner_flags_set"
_flags_set_in_process = 0
# MADV_PAGEOUT, which loses no page that the program has written.
_PAGE_OUT = 21
_MARK = "accel_runner_address_taken"
# These compare addresses to find tied weights, or use one only until their call returns.
_KEEP_NO_ADDRESS = frozenset(
    {"torch", "accelerate", "diffusers", "huggingface_hub", "peft", "safetensors", "transformers", "triton"}
)


class WeightWrites:
    """It may move weights out of a memory-mapped file. Later, the caller checks first that none has moved."""

    def __init__(self, tensors: Sequence[torch.Tensor], earlier: "WeightWrites | None" = None) -> None:
        tensors = list({id(tensor): tensor for tensor in tensors if tensor.numel()}.values())
        compared = tensors if _size(tensors) <= _CHEAP_BYTES else _set_flags(tensors)
        if _size(compared) > _MAX_COMPARED_BYTES:
            raise CacheMismatch("an array, a raw address or another process may write into them without being seen")
        self._values = [Values(tensor) for tensor in compared]
        compared_ids = set(map(id, compared))
        self._flagged = [tensor for tensor in tensors if id(tensor) not in compared_ids]
        self._counts = _times_flagged(self._flagged)
        self._flags_set = _flags_set_in_process
        # Some of eager's kernels, such as weight_norm's, take write access only to read. For a weight that has lost
        # its flag before, a checksum decides, so that the engine need not load all weights after each eager call.
        self._lost_flag: set[int] = earlier._lost_flag.intersection(map(id, tensors)) if earlier else set()
        self._checksums = {id(tensor): checksum(tensor) for tensor in self._flagged if id(tensor) in self._lost_flag}

    def any_since_start(self) -> bool:
        has_all_flags = self._flags_set == _flags_set_in_process and all(map(_has_flag, self._flagged))
        if not has_all_flags and not self._set_lost_flags_again():
            return True
        return not all(map(Values.is_current, self._values))

    def _set_lost_flags_again(self) -> bool:
        """Returns False unless the weights that have lost theirs are known to be unchanged."""
        counts = zip(self._flagged, self._counts, _times_flagged(self._flagged), strict=True)
        lost = [tensor for tensor, before, now in counts if before != now or not _has_flag(tensor)]
        self._lost_flag.update(map(id, lost))
        if any(id(tensor) not in self._checksums for tensor in lost) or (lost and _set_flags(lost)):
            return False
        if any(checksum(tensor) != self._checksums[id(tensor)] for tensor in lost):
            return False
        self._counts = _times_flagged(self._flagged)
        self._flags_set = _flags_set_in_process
        return True


class Seal:
    """Any write into one of the tensors breaks it. For a tensor that cannot be watched, it is broken from the start."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors = tensors
        self._is_set = all(map(_set_flag, tensors)) and not any(map(was_taken, tensors))
        self._counts = _times_flagged(tensors)

    def is_unbroken(self) -> bool:
        return self._is_set and all(map(_has_flag, self._tensors)) and self._counts == _times_flagged(self._tensors)


def _times_flagged(tensors: list[torch.Tensor]) -> list[int]:
    # The storages are not kept, so that `.half()` or `.cpu()` frees them.
    return list(map(getattr, map(torch.Tensor.untyped_storage, tensors), repeat(_COUNTER), repeat(0)))


def move_out_of_files(tensors: Sequence[torch.Tensor]) -> None:
    """Call it before autograd makes views of these weights. Those could not be told from the program's own arrays."""
    if _size(tensors) > _CHEAP_BYTES:
        _set_flags(tensors)


def _size(tensors: Sequence[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _set_flags(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the tensors for which the flag is not enough."""
    ours = Counter(tensor.untyped_storage()._cdata for tensor in tensors)
    # The storage's Python object is one more user.
    is_shared = {key: torch._C._storage_Use_Count(key) > count + 1 for key, count in ours.items()}
    shared = [tensor for tensor in tensors if is_shared[tensor.untyped_storage()._cdata]]
    if _size(shared) > 4 * _CHEAP_BYTES:
        # Usually a state_dict that the program has kept. A storage that NumPy has seen cannot be resized.
        shared = [tensor for tensor in shared if not tensor.untyped_storage().resizable()]
    compared = {id(tensor): tensor for tensor in (*shared, *filter(was_taken, tensors))}
    files = functools.cache(_private_file_mappings)
    for tensor in tensors:
        if id(tensor) in compared or _set_flag(tensor):
            continue
        if ours[tensor.untyped_storage()._cdata] == 1 and any(address_of(tensor) in span for span in files()):
            _move_into_memory(tensor)
        if not _set_flag(tensor):
            compared[id(tensor)] = tensor
    return list(compared.values())


def _set_flag(tensor: torch.Tensor) -> bool:
    global _flags_set_in_process
    storage = tensor.untyped_storage()
    if _has_flag(tensor) and hasattr(storage, _COUNTER):
        return True
    try:
        # The clone goes at once, so a later write copies nothing.
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        # The memory is a file's, NumPy's, or shared between processes.
        return False
    setattr(storage, _COUNTER, getattr(storage, _COUNTER, 0) + 1)
    _flags_set_in_process += 1
    return True


def _private_file_mappings() -> list[range]:
    """safetensors and `torch.load(mmap=True)` leave weights in these. No other process sees a write to them."""
    spans = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, _, _, inode = line.split()[:5]
        if permissions.endswith(b"p") and inode != b"0":
            spans.append(range(*(int(address, 16) for address in addresses.split(b"-"))))
    # The program may write through an array that NumPy has mapped.
    memmap = getattr(sys.modules.get("numpy"), "memmap", None)
    arrays = [value for value in gc.get_objects() if type(value) is memmap] if spans else []
    return [span for span in spans if not any(array.flags.writeable and array.ctypes.data in span for array in arrays)]


def _move_into_memory(tensor: torch.Tensor) -> None:
    mapped = tensor.untyped_storage()
    address = address_of(tensor)
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.detach().clone()
    # Another thread may be reading the old memory, so it stays mapped. The system is asked to take its pages back.
    tensor.untyped_storage().accel_runner_mapped = mapped  # type: ignore[attr-defined]
    start = address - address % mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + tensor.nbytes - start), _PAGE_OUT)


def was_taken(tensor: torch.Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _MARK)


def watch_addresses() -> None:
    """Marks each tensor whose raw address the program takes from now on. A write there leaves no other trace."""
    if hasattr(torch.Tensor.data_ptr, _MARK):
        return
    places: list[tuple[Any, str]] = [
        (torch.Tensor, "data_ptr"),
        (torch.Tensor, "__dlpack__"),
        (torch.UntypedStorage, "data_ptr"),
        (torch.TypedStorage, "data_ptr"),
        (torch.utils.dlpack, "to_dlpack"),
        (torch, "to_dlpack"),
    ]
    for owner, name in places:
        setattr(owner, name, _marking(getattr(owner, name)))


def hide_from_dynamo() -> None:
    from torch._dynamo import eval_frame

    eval_frame.skip_code(_marking(print).__code__)
    eval_frame.skip_code(_mark.__code__)


def _marking(take: Callable[..., Any]) -> Any:
    is_dlpack = take.__name__ == "__dlpack__"

    @functools.wraps(take)
    def accel_runner_take_address(source: Any, /, *args: Any, **kwargs: Any) -> Any:
        address = take(source, *args, **kwargs)
        caller = sys._getframe().f_back
        package = str(caller.f_globals.get("__name__")).partition(".")[0] if caller else ""
        if is_dlpack or package not in _KEEP_NO_ADDRESS:
            _mark(source)
        return address

    setattr(accel_runner_take_address, _MARK, True)
    return accel_runner_take_address


def _mark(source: Any) -> None:
    if isinstance(source, torch.TypedStorage):
        source = source._untyped_storage
    elif type(source) in (torch.Tensor, torch.nn.Parameter) and source.layout == torch.strided:
        source = source.untyped_storage()
    if isinstance(source, torch.UntypedStorage):
        setattr(source, _MARK, True)
