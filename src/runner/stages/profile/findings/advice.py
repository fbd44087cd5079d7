"""Advice that depends on what the script does already. It names the present setting and one to try."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from runner.inject.profiling.step_times import Loader
from runner.stages.profile.result import Finding

_MIN_PADDING_PCT = 50
_IN_TRACE = {
    "compiles": r"Torch-Compiled Region|CompiledFunction|^triton_(poi|per|red|tem)",
    "fuses_optimizer": r"_fused_(adam|sgd|adagrad)|FusedAdam|FusedSgd",
    "uses_sdpa": r"_scaled_dot_product_attention_math|^aten::scaled_dot_product_attention",
    "loads_in_process": r"_SingleProcessDataLoaderIter",
    "replays_graphs": r"GraphLaunch",
}


@dataclass(frozen=True)
class Facts:
    """What a recorded script was seen to do. A trace alone tells none of this."""

    loader: Loader | None = None
    loader_function: str | None = None
    optimizer: dict[str, Any] = field(default_factory=dict)
    # The mean `length` of a batch's rows, the `longest` row's real tokens, and the `mean` row's.
    padding: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_status(cls, stored: dict[str, Any]) -> "Facts":
        return cls(**{**stored, "loader": stored["loader"] and Loader(*stored["loader"])})


def habits_in(names: Iterable[str]) -> set[str]:
    """What the names of a trace's events show that the script does."""
    text = "\n".join(names)
    return {habit for habit, pattern in _IN_TRACE.items() if re.search(pattern, text, re.MULTILINE)}


def for_loading(facts: Facts, habits: set[str], waiting_share: float) -> str:
    if facts.loader is None and "loads_in_process" not in habits:
        return "raise num_workers, or prepare the data ahead of time"
    workers = facts.loader.workers if facts.loader else 0
    # The workers must make a batch in the time that the rest of the step takes.
    needed = max((workers or waiting_share) / max(1 - waiting_share, 0.01), 1)
    wanted = min(max(2 ** math.ceil(math.log2(needed)), 2 * workers, 2), 4 * max(workers, 2))
    return f"the DataLoader has num_workers={workers}; try num_workers={wanted}, or prepare the data ahead of time"


def for_optimizer(facts: Facts, habits: set[str]) -> str:
    name = facts.optimizer.get("name", "the optimizer")
    if facts.optimizer.get("is_fused") or "fuses_optimizer" in habits:
        return f"{name} is fused already, so use larger batches, or train fewer weights"
    if facts.optimizer.get("can_fuse"):
        return f"{name} has fused=False; try fused=True, or larger batches"
    if facts.optimizer:
        return f"{name} has no fused version; use larger batches, or an optimizer that takes fused=True"
    return "use a fused optimizer (fused=True), or larger batches"


def for_attention(habits: set[str]) -> str:
    if "uses_sdpa" in habits:
        return "torch found no fused kernel for these calls; try 16 bits, and a head size that is a multiple of 8"
    return 'use scaled_dot_product_attention, or attn_implementation="sdpa" in transformers'


def for_launches(habits: set[str]) -> str:
    untried = ["larger batches"]
    if "compiles" not in habits:
        untried.append("torch.compile")
    if "replays_graphs" not in habits:
        untried.append('CUDA graphs (mode="reduce-overhead")')
    return f"try {', or '.join(untried)}"


def for_copies(facts: Facts, largest_copy: str) -> str:
    if not any(word in largest_copy for word in ("Pageable", "Host")):
        return "copy less, or on a stream of its own"
    if facts.loader and facts.loader.pins_memory:
        return "the DataLoader pins its batches already, so look for other tensors that are made on the host"
    return "use pin_memory=True and non_blocking=True"


def padding_finding(facts: Facts, compute_share: float) -> Finding | None:
    if not facts.padding:
        return None
    length, longest, mean = (facts.padding[name] for name in ("length", "longest", "mean"))
    padding_pct = 100 * (1 - mean / length)
    if padding_pct < _MIN_PADDING_PCT:
        return None
    evidence = (
        f"{padding_pct:.0f}% of the tokens are padding: rows are {length:.0f} long, and hold {mean:.0f} on average"
    )
    if longest < 0.75 * length:
        advice = f'pad each batch only to its longest row, about {longest:.0f} (padding="longest", not "max_length")'
    else:
        advice = "batch rows of similar length together, or pack several into one"
    return Finding("padding", padding_pct, evidence, advice, padding_pct * compute_share)
