"""Editing nested dictionaries and lists by dotted key."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from runner.errors import Refused

KeyPath = tuple[str, ...]
# Hydra's mark for a setting that the user has to give.
MISSING = "???"


def merged(base: Any, update: Any, *, keep_if_missing: bool = False) -> Any:
    """With `keep_if_missing`, `???` does not replace a value, as when Hydra merges files."""
    if keep_if_missing and update == MISSING and base is not None:
        return base
    if not isinstance(base, dict) or not isinstance(update, dict):
        return copy.deepcopy(update)
    # A new `_target_` takes other arguments, so the old ones are dropped.
    if update.get("_target_", base.get("_target_")) != base.get("_target_", update.get("_target_")):
        return copy.deepcopy(update)
    return {**base, **{key: merged(base.get(key), new, keep_if_missing=keep_if_missing) for key, new in update.items()}}


def assign(tree: dict[str, Any], key: str, value: Any, *, keep_if_missing: bool = False) -> None:
    holder, last = _holder(tree, key)
    old = holder[last] if isinstance(holder, list) else holder.get(last)
    holder[last] = merged(old, value, keep_if_missing=keep_if_missing)


def apply(tree: dict[str, Any], key: str, value: Any, *, removes: bool) -> None:
    if removes:
        remove(tree, key)
    else:
        assign(tree, key, value, keep_if_missing=True)


def select(tree: Any, key: str) -> Any:
    for part in key.split("."):
        tree = tree.get(part) if isinstance(tree, dict) else None
    return tree


def remove(tree: dict[str, Any], key: str) -> bool:
    holder, last = _holder(tree, key)
    present = isinstance(holder, list) or last in holder
    if present:
        del holder[last]
    return present


def _holder(tree: dict[str, Any], key: str) -> tuple[Any, Any]:
    holder: Any = tree
    parts = key.split(".")
    for depth, part in enumerate(parts, start=1):
        step: Any = part
        if isinstance(holder, list):
            if not part.isdecimal() or int(part) >= len(holder):
                raise Refused(f"{key}: {'.'.join(parts[: depth - 1])} is a list of {len(holder)}, with no '{part}'")
            step = int(part)
        if depth == len(parts):
            break
        if not isinstance(holder[step] if isinstance(holder, list) else holder.get(step), dict | list):
            holder[step] = {}
        holder = holder[step]
    return holder, step


def leaves(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(tree, dict | list):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(value, (*path, str(key)))
    else:
        yield path, tree


def map_text(tree: Any, change: Callable[[KeyPath, str], Any], path: KeyPath = ()) -> Any:
    if isinstance(tree, dict):
        return {key: map_text(value, change, (*path, key)) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_text(item, change, (*path, str(index))) for index, item in enumerate(tree)]
    return change(path, tree) if isinstance(tree, str) else tree
