"""Resolving `${...}` with OmegaConf."""

import re
from datetime import datetime
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.reading import trees, yaml_files
from runner.errors import Refused
from runner.formats.typed import plain

MAX_REFERENCES = 1000
# One moment for all of a command, so that each point of a sweep gets the same `${now:...}`.
_STARTED = datetime.now()


def resolve(tree: dict[str, Any], context: dict[str, Any]) -> dict[str, Any]:
    """`tree` with its references filled in. They may point into it, or into `context`, which holds the defaults."""
    references = {path: value for path, value in trees.leaves(tree) if isinstance(value, str) and "${" in value}
    if not references:
        return tree
    whole = trees.merged(plain(context), plain(tree))
    _refuse_if_explosive({path: text for path, text in trees.leaves(whole) if isinstance(text, str) and "${" in text})
    register_resolvers()
    try:
        config = OmegaConf.create(whole)
    except OmegaConfBaseException as error:
        raise Refused(f"{error.full_key}: {str(error).splitlines()[0]}") from error

    def fill(path: trees.KeyPath, text: str) -> Any:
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

    return dict(trees.map_text(tree, fill))


def register_resolvers() -> None:
    """Hydra's, but `${hydra:...}` reads the config's own `hydra` node, because each point of a sweep has another."""
    setup_globals()
    OmegaConf.register_new_resolver("now", lambda pattern: _STARTED.strftime(pattern), replace=True)
    OmegaConf.register_new_resolver("hydra", lambda key, _root_: OmegaConf.select(_root_, f"hydra.{key}"), replace=True)
    OmegaConf.register_new_resolver(yaml_files.RESOLVER, yaml_files.replayed_folder, replace=True)


def _refuse_if_explosive(references: dict[trees.KeyPath, str]) -> None:
    """Nested references can grow exponentially. Count the look-ups before OmegaConf resolves them."""
    costs: dict[trees.KeyPath, int] = {}

    def cost(path: trees.KeyPath) -> int:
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
