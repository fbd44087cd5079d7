"""Resolving `${...}` with OmegaConf."""

import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.reading import trees
from runner.errors import Refused
from runner.formats.typed import plain

MAX_REFERENCES = 1000


def resolve(tree: dict[str, Any], context: dict[str, Any]) -> dict[str, Any]:
    """`tree` with its references filled in. They may point into it, or into `context`, which holds the defaults."""
    references = {path: value for path, value in trees.leaves(tree) if isinstance(value, str) and "${" in value}
    if not references:
        return tree
    _refuse_if_explosive(references)
    try:
        config = OmegaConf.create(trees.merged(context, plain(tree)))
    except OmegaConfBaseException as error:
        raise Refused(f"{error.full_key}: {str(error).splitlines()[0]}") from error

    def fill(path: trees.Path, text: str) -> Any:
        if path not in references:
            return text
        try:
            node: Any = config
            for part in path:
                node = node[int(part) if OmegaConf.is_list(node) else part]
            return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
        except (OmegaConfBaseException, RecursionError) as error:
            cause = str(error).splitlines()[0].rpartition("resolving interpolation: ")[2].strip('"')
            raise Refused(f"{'.'.join(path)}: {cause}") from error

    resolved: dict[str, Any] = trees.map_text(tree, fill)
    return resolved


def _refuse_if_explosive(references: dict[trees.Path, str]) -> None:
    """Nested references can grow exponentially. Count the look-ups before OmegaConf resolves them."""
    costs: dict[trees.Path, int] = {}

    def cost(path: trees.Path) -> int:
        if path not in costs:
            # Stop at a cycle. OmegaConf reports it later.
            costs[path] = 0
            total = 0
            for dots, key in re.findall(r"\$\{\s*(\.*)([\w.\[\]-]*)", references[path]):
                target = (*(path[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", key))
                total += 1 + sum(cost(other) for other in references if other[: len(target)] == target)
            costs[path] = total
        return costs[path]

    try:
        explosive = len(references) > MAX_REFERENCES or sum(map(cost, references)) > MAX_REFERENCES
    except RecursionError:
        explosive = True
    if explosive:
        raise Refused(f"the job needs more than {MAX_REFERENCES:,} look-ups of ${{...}}, which is the limit")
