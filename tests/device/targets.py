"""What a GPU must show, read from the figures of the checks."""

# Each work's row, and the speed-up over eager that it must reach.
SPEEDUPS = {
    "generation": ("a 1B Llama at batch 1", 5),
    "long_context": ("a 1B Llama with 4,096 tokens at batch 8", 1.5),
    "encoder": ("BERT base at batch 1", 3),
    "resnet": ("ResNet-50 at batch 1", 3),
}
TIMES_SOONER = 10
PLANNER_ERRORS_PCT = {"memory": 5, "step": 15}


def table(checks, is_gpu):
    """A figure is None until its checks have passed. The tiny models of a CPU meet and miss no target."""
    passed = {name: figures for name, figures in checks.items() if figures["outcome"] == "passed"}
    rows = []

    def add(name, figure, bound, **beside):
        ((kind, limit),) = bound.items()
        is_met = None
        if is_gpu and figure is not None:
            is_met = figure >= limit if kind == "at_least" else abs(figure) <= limit
        rows.append({"row": name, "figure": figure, **bound, "is_met": is_met, **beside})

    for work, (title, speedup) in SPEEDUPS.items():
        ways = [passed[name] for name in (work, f"inductor_{work}") if name in passed]
        ours = min(ways, key=lambda figures: figures["round_s"], default={})
        peer = passed.get(f"compiled_{work}", {})
        add(f"{title}: times eager's speed", ours.get("speedup"), {"at_least": speedup}, peer=peer.get("speedup"))
        if work == "generation":
            add(f"{title}: times the peer's speed", _ratio(peer, ours, "round_s"), {"at_least": 1})
            for cache, times in (("an empty", peer), ("a full", peer.get("second_process", {}))):
                name = f"{title}: times sooner than the peer's first answer, with {cache} compile cache"
                add(name, _ratio(times, ours, "first_answer_s"), {"at_least": TIMES_SOONER})
    for figure, limit in PLANNER_ERRORS_PCT.items():
        error_pct = passed.get("training", {}).get(f"{figure}_error_pct")
        add(f"the planner's {figure}: error in percent", error_pct, {"within": limit})
    return rows


def _ratio(theirs, ours, time):
    return theirs[time] / ours[time] if theirs and ours else None


def as_text(row):
    figure = "not measured" if row["figure"] is None else f"{row['figure']:.2f}"
    peer = f" (the peer: {row['peer']:.2f})" if row.get("peer") else ""
    verdict = {None: "", True: ", met", False: ", MISSED"}[row["is_met"]]
    return f"{row['row']}: {figure}{peer}{verdict}"
