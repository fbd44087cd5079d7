"""The identifier that a file's array gets."""

import re
from pathlib import Path

from runner.errors import Refused

SIZE_SUFFIX = "_size"
# The keywords of C and C++, and what their compilers and the headers that we include may define.
_TAKEN = frozenset(
    """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class compl
    concept const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype default delete
    do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires restrict return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while
    xor xor_eq abort abs assert clock errno exit exp free index linux log main malloc NULL offsetof pow random read
    remove round select signal std stderr stdin stdout system time unix write
    """.split()  # noqa: SIM905
)


def identifier(path: Path) -> str:
    name = re.sub(r"[^\x00-\x7f]", lambda found: f"u{ord(found[0]):04x}", path.name.removesuffix(".cache"))
    name = re.sub(r"\W", "_", name)
    is_reserved = name in _TAKEN or re.fullmatch(r"(\d|_[A-Z_]).*|(u?int\w*|size|ptrdiff)_t|", name)
    return f"cache_{name}" if is_reserved else name


def array_names(paths: list[Path]) -> dict[str, Path]:
    """Sorted by name."""
    names: dict[str, Path] = {}
    for path in paths:
        if names.setdefault(name := identifier(path), path) != path:
            raise Refused(f"{names[name]} and {path} would both be named {name}: rename one")
    return dict(sorted(names.items()))
