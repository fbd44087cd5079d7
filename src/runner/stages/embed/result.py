"""What an embed run did: the fields of its result.json."""

from dataclasses import dataclass, field


@dataclass
class Item:
    """An array of a header, a category of a dump, or a part of a cache."""

    name: str
    size_bytes: int
    detail: str = ""


@dataclass
class EmbedResult:
    # The header, bundle or folder that was written or checked; None if the run only looked.
    output: str | None
    # False if the output was as it should be already.
    changed: bool = False
    items: list[Item] = field(default_factory=list)
    fingerprint: dict[str, str] = field(default_factory=dict)
    # After a restore: what another process needs in order to find the cache.
    cache_variables: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
