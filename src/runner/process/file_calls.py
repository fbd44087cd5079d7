"""Stops a program and all its descendants before each system call that may change a file.

A seccomp filter makes the kernel hold such a call until we answer; see seccomp_unotify(2). This guards against
accidents, not against a hostile program.
"""

import ctypes
import errno
import fcntl
import os
import platform
import re
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

LIBC = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class _Syscall:
    action: str
    x86_64: int
    aarch64: int | None
    # `folder` is the descriptor from which `path` starts. Without a path, it is the file itself.
    arguments: str
    follows_links: bool = False


_SYSCALLS = {
    "open": _Syscall("open", 2, None, "path open_flags", True),
    "creat": _Syscall("open", 85, None, "path", True),
    "openat": _Syscall("open", 257, 56, "folder path open_flags", True),
    "openat2": _Syscall("open", 437, 437, "folder path open_how", True),
    "truncate": _Syscall("cut", 76, 45, "path", True),
    "ftruncate": _Syscall("cut", 77, 46, "folder length"),
    "unlink": _Syscall("remove", 87, None, "path"),
    "unlinkat": _Syscall("remove", 263, 35, "folder path"),
    "rmdir": _Syscall("remove", 84, None, "path"),
    "rename": _Syscall("rename", 82, None, "path new_path"),
    "renameat": _Syscall("rename", 264, 38, "folder path new_folder new_path"),
    "renameat2": _Syscall("rename", 316, 276, "folder path new_folder new_path rename_flags"),
    "mkdir": _Syscall("make", 83, None, "path"),
    "mkdirat": _Syscall("make", 258, 34, "folder path"),
    "mknod": _Syscall("make", 133, None, "path"),
    "mknodat": _Syscall("make", 259, 33, "folder path"),
    "symlink": _Syscall("make", 88, None, "_ path"),
    "symlinkat": _Syscall("make", 266, 36, "_ folder path"),
    "link": _Syscall("make", 86, None, "_ path"),
    "linkat": _Syscall("make", 265, 37, "_ _ folder path"),
    "chmod": _Syscall("mode or time", 90, None, "path", True),
    "fchmod": _Syscall("mode or time", 91, 52, "folder"),
    "fchmodat": _Syscall("mode or time", 268, 53, "folder path", True),
    "fchmodat2": _Syscall("mode or time", 452, 452, "folder path _ at_flags", True),
    "utime": _Syscall("mode or time", 132, None, "path", True),
    "utimes": _Syscall("mode or time", 235, None, "path", True),
    "futimesat": _Syscall("mode or time", 261, None, "folder path", True),
    "utimensat": _Syscall("mode or time", 280, 88, "folder path _ at_flags", True),
    "chown": _Syscall("owner or xattr", 92, None, "path", True),
    "lchown": _Syscall("owner or xattr", 94, None, "path"),
    "fchown": _Syscall("owner or xattr", 93, 55, "folder"),
    "fchownat": _Syscall("owner or xattr", 260, 54, "folder path _ _ at_flags", True),
    "setxattr": _Syscall("owner or xattr", 188, 5, "path", True),
    "lsetxattr": _Syscall("owner or xattr", 189, 6, "path"),
    "fsetxattr": _Syscall("owner or xattr", 190, 7, "folder"),
    "removexattr": _Syscall("owner or xattr", 197, 14, "path", True),
    "lremovexattr": _Syscall("owner or xattr", 198, 15, "path"),
    "fremovexattr": _Syscall("owner or xattr", 199, 16, "folder"),
}
_MACHINE = platform.machine()
_BY_NUMBER = {number: call for call in _SYSCALLS.values() if (number := getattr(call, _MACHINE, None))}
_AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_SECCOMP = {"x86_64": 317, "aarch64": 277}
_IO_URING_SETUP = 425
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_MAX_LINKS = 40
_PATH_MAX = 4096

# From linux/prctl.h, linux/seccomp.h and linux/bpf_common.h. They are the same on both processors.
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
_FLAG_SPEC_ALLOW = 4
_FLAG_NEW_LISTENER = 8
_FLAG_WAIT_KILLABLE_RECV = 32
_NOTIF_RECV = 0xC0502100
_NOTIF_SEND = 0xC0182101
_CONTINUE = 1
_RET_ERRNO = 0x00050000
_RET_USER_NOTIF = 0x7FC00000
_RET_ALLOW = 0x7FFF0000
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_ANY_BIT = 0x45
_RETURN = 0x06
# struct seccomp_notif: id, pid, flags, nr, arch, instruction_pointer, args.
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")

# Data loaders make one of these for each tensor.
_SHARED_MEMORY = re.compile(r"/dev/shm/(torch_\d+_\d+_\d+|sem\.[\w.-]+|nccl-\w+|psm_[0-9a-f]+)$")
_OWN_DESCRIPTORS = re.compile(r"^/(proc/(thread-)?self|dev(?=/fd/))(?=/)")


class Unseen(Exception):
    """We cannot tell which file a call is about."""


@dataclass(frozen=True)
class FileCall:
    action: str
    # Absolute, and with no link among its parents.
    path: Path
    new_path: Path | None
    # Those of open(2) or renameat2(2).
    flags: int


def checked(result: int) -> int:
    """The result of a C function that sets errno."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def adopt_orphans(wanted: bool) -> None:
    """Many systems let us read a process's memory only while it is our descendant."""
    _prctl(_PR_SET_CHILD_SUBREAPER, wanted)


def _prctl(option: int, value: int) -> None:
    checked(LIBC.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def hold_calls() -> int:
    """Filters the calling thread for good, and all that it starts. Returns the descriptor on which calls arrive."""
    kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if _MACHINE not in _SECCOMP or kernel < (5, 5):
        raise OSError(errno.ENOSYS, "it needs Linux 5.5 on x86_64 or aarch64")
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if scope.exists() and int(scope.read_text()) > (1 if os.getuid() else 2):
        raise OSError(errno.EPERM, "kernel.yama.ptrace_scope forbids it")
    steps = _filter()
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    # Without SPEC_ALLOW, older kernels turn off a kind of speculation, which would slow the steps.
    flags = _FLAG_NEW_LISTENER | _FLAG_SPEC_ALLOW
    if kernel >= (5, 19):
        flags |= _FLAG_WAIT_KILLABLE_RECV
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    return checked(LIBC.syscall(*map(ctypes.c_long, (_SECCOMP[_MACHINE], _SET_MODE_FILTER, flags)), program))


def _filter() -> list[tuple[int, int, int, int]]:
    """Each step is an operation, how many steps to skip if it is true and if it is false, and a value."""
    notify = (_RETURN, 0, 0, _RET_USER_NOTIF)
    allow = (_RETURN, 0, 0, _RET_ALLOW)
    # In struct seccomp_data, the call's number is at 0, the architecture at 4, and the arguments start at 16.
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _AUDIT_ARCH[_MACHINE]), notify, (_LOAD, 0, 0, 0)]
    # What goes through io_uring passes no filter. Programs take this error for an old kernel, and use plain calls.
    steps += [(_IF_EQUAL, 0, 1, _IO_URING_SETUP), (_RETURN, 0, 0, _RET_ERRNO | errno.ENOSYS)]
    for number, call in _BY_NUMBER.items():
        names = call.arguments.split()
        load_last = (_LOAD, 0, 0, 16 + 8 * (len(names) - 1))
        if names[-1] == "open_flags":
            writing = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
            body = [load_last, (_IF_ANY_BIT, 0, 1, writing), notify, allow]
        elif names[-1] == "length":
            # The file is open for writing, so its original is kept. Other lengths mostly make a file longer.
            body = [load_last, (_IF_EQUAL, 0, 1, 0), notify, allow]
        else:
            body = [notify]
        steps += [(_IF_EQUAL, 0, len(body), number), *body]
    return [*steps, allow]


class HeldCall:
    """The next call on `listener`. Raises `FileNotFoundError` if a signal has ended it meanwhile."""

    def __init__(self, listener: int) -> None:
        self._listener = listener
        notification = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(listener, _NOTIF_RECV, notification)
        self._id, thread, _, self._number, self._arch, _, *self._values = _NOTIFICATION.unpack(notification)
        self._proc = f"/proc/{thread}"

    def answer(self, error: int) -> None:
        """With 0 the call goes on. Otherwise it fails with that errno."""
        # The thread may have been killed.
        with suppress(FileNotFoundError):
            response = struct.pack("=QqiI", self._id, 0, -error, 0 if error else _CONTINUE)
            fcntl.ioctl(self._listener, _NOTIF_SEND, response)

    def read(self) -> FileCall | None:
        """None if the call is about no file on a disk, or is going to fail by itself."""
        if self._arch != _AUDIT_ARCH[_MACHINE]:
            raise Unseen("a 32-bit program")
        call = _BY_NUMBER[self._number]
        given = dict(zip(call.arguments.split(), self._values, strict=False))
        if "open_how" in given:
            flags = int.from_bytes(self._memory(given["open_how"])[:4], "little")
        elif call.action == "open":
            flags = given.get("open_flags", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        else:
            flags = given.get("rename_flags", 0)
        follows = call.follows_links and not given.get("at_flags", 0) & _AT_SYMLINK_NOFOLLOW
        if flags & os.O_NOFOLLOW or (flags & os.O_CREAT and flags & os.O_EXCL):
            follows = False
        path = self._path(given.get("folder", _AT_FDCWD), given.get("path", 0), follows)
        if path is None:
            return None
        if call.action != "rename":
            return FileCall(call.action, path, None, flags)
        new_path = self._path(given.get("new_folder", _AT_FDCWD), given["new_path"], False)
        return FileCall(call.action, path, new_path, flags) if new_path else None

    def _memory(self, address: int) -> bytes:
        try:
            descriptor = os.open(f"{self._proc}/mem", os.O_RDONLY)
        except (FileNotFoundError, ProcessLookupError):
            # The process has been killed, so its call never happens.
            return b""
        try:
            return os.pread(descriptor, _PATH_MAX, address)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            # The kernel cannot read at that address either.
            return b""
        finally:
            os.close(descriptor)

    def _path(self, folder: int, address: int, follows: bool) -> Path | None:
        text = os.fsdecode(self._memory(address).partition(b"\0")[0]) if address else ""
        if _SHARED_MEMORY.match(text):
            return None
        descriptor = ctypes.c_int(folder).value
        start = f"{self._proc}/cwd" if descriptor == _AT_FDCWD else f"{self._proc}/fd/{descriptor}"
        if not text:
            # The descriptor's entry in /proc is a link to its file.
            start, _, text = start.rpartition("/")
            follows = True
        for _ in range(_MAX_LINKS):
            if text.startswith("/"):
                start = f"{self._proc}/root"
                text = _OWN_DESCRIPTORS.sub(self._proc, text)
            parent, _, name = f"{start}/{text}".rstrip("/").rpartition("/")
            try:
                path = _real_folder(parent, name)
                if not follows or not path.is_symlink():
                    return path
                text = os.readlink(path)  # noqa: PTH115 - a Path would drop parts of it
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG):
                    return None
                raise
            start = parent
        return None


def _real_folder(parent: str, name: str) -> Path:
    """The kernel resolves `parent`, which is much faster than `realpath`."""
    if name in (".", ".."):
        return _real_folder(f"{parent}/{name}", "")
    descriptor = os.open(parent, os.O_PATH | os.O_DIRECTORY)
    try:
        real = os.readlink(f"/proc/self/fd/{descriptor}")  # noqa: PTH115 - this runs for every call
        facts = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    with suppress(FileNotFoundError):
        if os.path.samestat(facts, os.lstat(real)):
            return Path(real, name)
    if real.endswith(" (deleted)") or real.startswith("/proc/"):
        raise FileNotFoundError(errno.ENOENT, "the folder is gone")
    raise Unseen("a program with mounts of its own, as in a container")
