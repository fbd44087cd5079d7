"""How many layers each pipeline stage holds."""

import functools

from runner.stages.auto_settings.model.architecture import Architecture

Split = tuple[int, ...]


def default_split(model: Architecture, pp: int, vpp: int, rule: str) -> Split | None:
    """What the framework does when it is told only the number of stages, or else the nearest that it takes."""
    if rule == "cost":
        return by_cumulative_cost(model, pp)
    return (model.layers // pp,) * pp if model.layers % (pp * vpp) == 0 else balanced(model, pp, vpp)


@functools.lru_cache(maxsize=4096)
def balanced(model: Architecture, pp: int, vpp: int) -> Split | None:
    """Equal stages between a first and a last one, chosen to minimise the slowest stage, with the head included."""
    units, remainder = divmod(model.layers, vpp)
    if remainder or units < pp:
        return None
    if pp == 1:
        return (model.layers,)
    head = model.vocab * model.hidden / model.active_weights(bool(model.experts)) / vpp
    options = []
    for middle in range(max(units // pp - 1, 1), units // pp + 2):
        ends = units - middle * (pp - 2)
        options += [(ends - last, *[middle] * (pp - 2), last) for last in range(1, ends)]
    # On a tie, prefer the smaller first stage, because it holds the most micro-batches.
    best = min(options, key=lambda split: (max(*split[:-1], split[-1] + head), split[0]))
    return tuple(count * vpp for count in best)


@functools.lru_cache(maxsize=4096)
def by_cumulative_cost(model: Architecture, pp: int) -> Split:
    """nanotron's rule: a stage ends with the block that takes the running cost to its share. Late ones may be empty."""
    layer = model.hidden * (4 * model.hidden + 3 * model.ffn)
    total = model.layers * layer + model.vocab * model.hidden
    counts, stage = [0] * pp, 0
    for done in range(1, model.layers + 1):
        counts[stage] += 1
        if done * layer * pp >= total * (stage + 1):
            stage += 1
    return tuple(counts)
