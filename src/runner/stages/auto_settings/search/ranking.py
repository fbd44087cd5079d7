"""Every layout that the framework would accept for a model, a device count and a batch, priced and sorted.

The result is the best with its ranges, days and cost, or that nothing fits.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from runner.errors import Failed, Refused
from runner.formats.files import csv_text, write_text
from runner.stages.auto_settings import layouts
from runner.stages.auto_settings.calibration.stored import add_ranges
from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.memory_model import Footprint
from runner.stages.auto_settings.cost.pricing import Prices
from runner.stages.auto_settings.layouts import FEWEST, Candidate, module_bits
from runner.stages.auto_settings.result import LAYOUTS_FILE, AutoSettingsResult, Layout
from runner.stages.auto_settings.settings import AutoSettingsJob
from runner.workload.model.architecture import Architecture

T = TypeVar("T")
MAX_LAYOUTS = 500_000
# Beyond these a layout is tried only if it is pinned.
_MAX_MBS = 64
_MAX_VPP = 12
# Chunks are uneven only where this few layers are missing, as if the embedding and the loss took their places.
_MAX_MISSING_LAYERS = 4
# With shorter slices of a sequence, the attention kernel cannot use the whole device.
_MIN_CP_TOKENS = 2048
MAX_ROWS = 5000
# Pricing takes about 1 kB for each stage of a layout, and is fastest while its arrays stay in the processor's cache.
_STAGES_AT_ONCE = 12_000
# No measured run offloads, and hosts differ widely.
_OFFLOAD_TIME_FACTOR = 2.0


def divisors(number: int, most: float = math.inf) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted(divisor for divisor in {*small, *(number // divisor for divisor in small)} if divisor <= most)


def batch_splits(job: AutoSettingsJob, dp: int) -> list[tuple[int, int]]:
    """Pairs of a micro-batch and the number of them in a step."""
    pin, (each, rest) = job.auto_settings.pin, divmod(job.auto_settings.global_batch, dp)
    sizes = [] if rest else divisors(each, math.inf if pin.mbs or pin.microbatches else _MAX_MBS)
    return [(mbs, each // mbs) for mbs in sizes if pin.mbs in (None, mbs) and pin.microbatches in (None, each // mbs)]


def candidates(job: AutoSettingsJob, model: Architecture) -> list[Candidate]:
    pin = job.auto_settings.pin
    memory = job.memory
    seq_len = job.auto_settings.seq_len
    if model.experts and not job.framework.supports_experts:
        raise Refused(f"{memory.framework} is priced for dense models only")
    found = []
    for tp, cp, pp, dp in _meshes(job, model):
        # Megatron's experts need sequence parallelism beside tensor parallelism.
        needs_split = tp > 1 and (model.experts > 0 or job.framework.is_eager)
        can_split = tp > 1 and "sp" in memory.parallelism and seq_len % (tp * cp) == 0
        sequence = _pinned(pin.sp, [sp for sp in (True, False) if (can_split if sp else not needs_split)])
        experts = _expert_meshes(job, model, tp, dp * cp)
        sharding = list(itertools.product(experts, sequence, _zero(job, tp, cp, pp, dp * cp)))
        for (vpp, split), (mbs, microbatches) in itertools.product(_pipelines(job, model, pp), batch_splits(job, dp)):
            if vpp == 1 or microbatches % pp == 0:
                found += [
                    Candidate(
                        seq_len, split, mbs, microbatches, dp, tp, vpp, cp, ep, sp, zero, selective, count, etp, modules
                    )
                    for selective, count, modules in _recomputing(job, model, vpp)
                    for (ep, etp), sp, zero in sharding
                ]
                if len(found) > MAX_LAYOUTS:
                    raise Refused(
                        f"there are more than {MAX_LAYOUTS:,} layouts to price, which is the limit; "
                        "narrow the search with auto_settings.pin, such as auto_settings.pin.mbs=1"
                    )
    return found


def with_recomputed_modules(job: AutoSettingsJob, model: Architecture, short: Iterable[Candidate]) -> list[Candidate]:
    """For layouts that are short of memory: the same with cheap modules recomputed instead of whole layers."""
    pin = job.auto_settings.pin
    is_open = pin.recompute is None and pin.recompute_layers is None and pin.recomputed_modules is None
    if not (is_open and job.framework.recomputes_modules and "selective" in job.memory.recompute):
        return []
    # In a dense layer, the norm is fused into the linear module after it, and only the whole MLP can be recomputed.
    names = ["layernorm", "moe_act"] if model.experts else ["mlp"]
    modules = module_bits([*names, "mla_up_proj"] if model.kv_lora_rank else names)
    return [one._replace(recomputed=0, modules=modules) for one in short]


def _expert_meshes(job: AutoSettingsJob, model: Architecture, tp: int, replicas: int) -> list[tuple[int, int]]:
    """Pairs of ep and the experts' own tp. Together they share out the devices of one pipeline stage."""
    pinned = job.auto_settings.pin.expert_tp
    if not model.experts:
        return [(ep, 1) for ep in _choices(job, "ep", [1]) if pinned in (None, 1)]
    return [
        (ep, etp)
        for etp in ([pinned] if pinned else sorted({1, tp}))
        if tp * replicas % etp == 0 and model.expert_ffn % etp == 0
        for ep in _choices(job, "ep", divisors(math.gcd(tp * replicas // etp, model.experts)))
    ]


def _zero(job: AutoSettingsJob, tp: int, cp: int, pp: int, replicas: int) -> list[int]:
    pinned, offered = job.auto_settings.pin.zero, job.memory.zero
    if job.memory.optimizer != "adamw":
        offered = [0]
    # Megatron's FSDP has no pipeline, and needs another CUDA_DEVICE_MAX_CONNECTIONS than tp and cp do.
    if not job.framework.is_eager and (pp > 1 or (tp * cp > 1 and pinned is None)):
        offered = [stage for stage in offered if stage < 3]
    if pinned is not None:
        return _pinned(pinned, offered)
    if replicas > 1:
        return offered
    # With one replica there is nothing to shard.
    return [0] if job.framework.is_eager and 0 in offered else offered[:1]


def _pinned(pinned: T | None, options: Iterable[T]) -> list[T]:
    return [option for option in options if pinned in (None, option)]


def _choices(job: AutoSettingsJob, name: str, options: Iterable[int], usual: float = math.inf) -> list[int]:
    pinned = getattr(job.auto_settings.pin, name)
    most = 1 if name not in job.memory.parallelism else math.inf if pinned else max(usual, 1)
    return [option for option in _pinned(pinned, options) if option <= most]


def _meshes(job: AutoSettingsJob, model: Architecture) -> Iterator[tuple[int, int, int, int]]:
    settings = job.auto_settings
    pin, devices = settings.pin, settings.devices
    widths = math.gcd(devices, model.kv_heads, model.ffn, model.shared_expert_ffn)
    for tp in _choices(job, "tp", divisors(widths), usual=2 * settings.devices_per_node):
        for cp in _choices(job, "cp", divisors(devices // tp), usual=settings.seq_len // _MIN_CP_TOKENS):
            if cp == 1 or (settings.seq_len % (2 * cp) == 0 and job.memory.flash_attention):
                for pp in _choices(job, "pp", divisors(devices // (tp * cp), model.layers)):
                    if pin.dp in (None, dp := devices // (tp * cp * pp)):
                        yield tp, cp, pp, dp


def _pipelines(job: AutoSettingsJob, model: Architecture, pp: int) -> Iterator[tuple[int, layouts.Split]]:
    rule, pinned = job.memory.stage_split, job.auto_settings.pin.stage_layers
    if pinned and sum(pinned) != model.layers:
        total = sum(pinned)
        raise Refused(f"auto_settings.pin.stage_layers adds up to {total}, and the model has {model.layers} layers")
    most = min((model.layers + _MAX_MISSING_LAYERS) // pp, model.layers) if pp > 1 else 1
    for vpp in _choices(job, "vpp", range(1, most + 1), usual=_MAX_VPP):
        options: list[layouts.Split | None] = []
        if model.layers % vpp == 0:
            options.append(layouts.default_split(model, pp, vpp, rule))
            options.append(layouts.balanced(model, pp, vpp) if rule == "ends" else None)
        missing_layers = -model.layers % (pp * vpp)
        if rule == "ends" and vpp > 1 and (missing_layers <= _MAX_MISSING_LAYERS or job.auto_settings.pin.vpp):
            options.append(layouts.with_short_chunks(model.layers, pp, vpp))
        if pinned:
            options = [tuple(pinned)] if any(options) or not any(count % vpp for count in pinned) else []
        for split in dict.fromkeys(options):
            # A stage before the last that got no layer would stand idle.
            if split and len(split) == pp and all(split[:-1]):
                yield vpp, split


def _recomputing(job: AutoSettingsJob, model: Architecture, vpp: int) -> list[tuple[bool, int, int]]:
    """Whether it is selective, the count for a chunk, and the recomputed modules."""
    pin, offered = job.auto_settings.pin, job.memory.recompute
    if pin.recomputed_modules:
        return [(False, 0, module_bits(pin.recomputed_modules))]
    if pin.recompute_layers is not None:
        return [] if pin.recompute_layers % vpp else [(False, pin.recompute_layers // vpp, 0)]
    counts = {"none": 0, "selective": 0, "partial": FEWEST, "full": model.layers}
    kinds = [pin.recompute or ("partial" if "partial" in offered or {"none", "full"} <= {*offered} else offered[0])]
    # Flash attention keeps no scores, so recomputing them alone would only cost time.
    saves_memory = job.framework.is_eager or not job.memory.flash_attention
    if not pin.recompute and "selective" in offered and saves_memory:
        kinds.append("selective")
    return [(kind == "selective", counts[kind], 0) for kind in dict.fromkeys(kinds)]


def no_layout(job: AutoSettingsJob, model: Architecture | None) -> Refused:
    pins = "".join(f" {name}={value}" for name, value in job.auto_settings.pin.given().items())
    layout = f"layout with{pins}" if pins else "layout"
    return Refused(f"there is no {layout}: {_why_no_layout(job, model)}")


def _why_no_layout(job: AutoSettingsJob, model: Architecture | None) -> str:
    """The first rule that no layout satisfies. Without a `model` there is only data parallelism."""
    settings = job.auto_settings
    pin, devices, batch = settings.pin, settings.devices, settings.global_batch
    replicas = sorted({dp for *_, dp in _meshes(job, model)}) if model else _pinned(pin.dp, [devices])
    if model and pin.tp and model.kv_heads % pin.tp:
        return f"tp must divide the model's {model.kv_heads} key and value heads"
    if not replicas:
        return f"dp × tp × cp × pp must be {devices}, with tp dividing the MLP and 2 × cp the sequence"
    if not any(batch_splits(job, dp) for dp in replicas):
        each = replicas[0] * (pin.mbs or 1)
        nearest = each * (pin.microbatches or max(round(batch / each), 1))
        return f"dp × mbs × microbatches must be the batch of {batch}; try auto_settings.global_batch={nearest}"
    return (
        "sp needs tp above 1, ep must divide the experts, ep × expert_tp must divide dp × cp × tp, ZeRO-3 in Megatron "
        "needs pp=1, and vpp needs a pipeline whose length divides the micro-batches, and about a layer for each chunk"
    )


class Search:
    def __init__(self, job: AutoSettingsJob, model: Architecture, coefficients: Coefficients) -> None:
        self._job, self._model, self._coefficients = job, model, coefficients
        self.candidates: list[Candidate] = []
        self._step_s: list[float] = []
        self._reserved_gib: list[float] = []
        self.fitting = 0

    def run(self) -> "Search":
        short_of_memory = self.add(candidates(self._job, self._model))
        self.add(with_recomputed_modules(self._job, self._model, short_of_memory))
        if not self.fitting and self._job.framework.offloads:
            # Only ZeRO-3 can offload the weights too.
            found = self.candidates
            self.add([one._replace(offload=kind) for one in found for kind in ((1, 2) if one.zero == 3 else (1,))])
        return self

    def add(self, found: Sequence[Candidate]) -> list[Candidate]:
        """Returns those that fit only by recomputing layers."""
        short_of_memory: list[Candidate] = []
        ends = np.cumsum([len(one.split) for one in found])
        cuts = np.searchsorted(ends, np.arange(_STAGES_AT_ONCE, ends.max(initial=0), _STAGES_AT_ONCE)).tolist()
        for start, end in zip([0, *cuts], [*cuts, len(found)], strict=True):
            if part := found[start:end]:
                prices = self.prices(part)
                self._step_s += np.where(prices.fits, prices.step_s, math.inf).tolist()
                self._reserved_gib += prices.reserved_gib.tolist()
                self.fitting += int(prices.fits.sum())
                short_of_memory += itertools.compress(part, prices.fits & prices.recomputes_layers)
        self.candidates += found
        return short_of_memory

    def best(self, rows: int = MAX_ROWS) -> list[Candidate]:
        """The layouts that fit, sorted by speed, and then the others, sorted by memory."""
        order = np.lexsort((self._reserved_gib, self._step_s))[:rows]
        return [self.candidates[index] for index in order.tolist()]

    def prices(self, part: Sequence[Candidate]) -> Prices:
        return Prices(Footprint(self._job, self._model, part), self._coefficients)


def add_ranges_and_cost(job: AutoSettingsJob, layouts: Iterable[Layout], factors: dict[str, float]) -> None:
    settings = job.auto_settings
    for layout in layouts:
        add_ranges(layout, factors)
        if layout.offload != "none":
            add_ranges(layout, {"step_s": max(factors["step_s"], _OFFLOAD_TIME_FACTOR)})
        if settings.tokens and layout.tokens_per_s:
            hours = settings.tokens / layout.tokens_per_s / 3600
            layout.days = hours / 24
            if settings.price_per_device_hour is not None:
                layout.cost = hours * settings.devices * settings.price_per_device_hour


def conclude(
    job: AutoSettingsJob, layouts: list[Layout], remedies: Iterable[str], result: AutoSettingsResult, run_dir: Path
) -> Layout:
    """Fill in the result and return the best layout. `remedies` is read only if nothing fits."""
    if job.cap_gib > (job.device.memory_gib or math.inf):
        result.notes.append(f"memory.cap_gib is more than the {job.device.memory_gib:g} GiB that the device has.")
    rows = [
        [" ".join(map(str, cell)) if isinstance(cell, list) else cell for cell in vars(layout).values()]
        for layout in layouts
    ]
    write_text(run_dir / LAYOUTS_FILE, csv_text([list(vars(layouts[0])), *rows]))
    first = layouts[0]
    if first.fits:
        result.best = first
        if first.step_high_s:
            result.layouts_tied = sum(one.fits and (one.step_s or 0) <= first.step_high_s for one in layouts)
        return first
    result.nearest_miss = first
    enough = math.ceil(first.reserved_gib / (1 - job.memory.margin) * 100 + 1e-6) / 100
    result.remedies = [*remedies, f"memory.cap_gib={enough:g}"]
    needs = f"the nearest miss needs {enough:.3g} GiB with the margin"
    raise Failed(f"nothing fits: {needs}, and the cap is {job.cap_gib:.3g} GiB", result)
