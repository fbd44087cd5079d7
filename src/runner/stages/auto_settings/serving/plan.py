"""`job=plan_serving`: the best deployment within the limits, and its command for vLLM 0.36 or SGLang 1.0."""

import json
import math
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from runner.errors import Failed, Refused
from runner.formats.files import csv_text, write_text
from runner.stages.auto_settings.calibration import stored
from runner.stages.auto_settings.cost.memory_model import GIB
from runner.stages.auto_settings.result import LAYOUTS_FILE, AutoSettingsResult, Deployment
from runner.stages.auto_settings.search.ranking import divisors
from runner.stages.auto_settings.serving.cost import Replica, ServingPrices, engine_defaults
from runner.stages.auto_settings.settings import AutoSettingsJob
from runner.workload.model.architecture import Architecture, Details
from runner.workload.model.reading import architecture_of, positions_of, read_config

# Each quantiser has its own words in `quantization_config`. The first pattern that is found gives the format.
_FORMATS = {
    "mxfp4": r'mxfp4|"dtype": "fp4"',
    "nvfp4": r"nvfp4",
    "int4": r'bits": 4',
    "fp8": r'fp8|"weights": \{[^}]*"type": "float"',
    "int8": r'bits": 8',
}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
_FLAGS = {
    "tp": ("--tensor-parallel-size", "--tp-size"),
    "pp": ("--pipeline-parallel-size", "--pp-size"),
    "dp": ("--data-parallel-size", "--dp-size"),
    "nodes": ("--nnodes", "--nnodes"),
    "running": ("--max-num-seqs", "--max-running-requests"),
    "chunk": ("--max-num-batched-tokens", "--chunked-prefill-size"),
    "context": ("--max-model-len", "--context-length"),
    "fraction": ("--gpu-memory-utilization", "--mem-fraction-static"),
}
_MAX_PP = 16
# SGLang takes prompts that are a little shorter than its context.
_SPARE_TOKENS = 8
_LIMITS = ("ttft_ms", "tpot_ms")


class Checkpoint:
    def __init__(self, config: dict[str, Any]) -> None:
        quantization = Details(config).quantization
        text = json.dumps(quantization).lower()
        self.positions = positions_of(config)
        # Empty if the quantiser is not known.
        self.weights = "fp16" if (config.get("dtype") or config.get("torch_dtype")) == "float16" else "bf16"
        if quantization:
            self.weights = next((name for name, words in _FORMATS.items() if re.search(words, text)), "")
        self.has_fp8_cache = bool(quantization.get("kv_cache_scheme") or quantization.get("kv_cache_quant_algo"))
        # How many weights of a row share a scale.
        block = re.search(r'(?:group_size": |block_size": \[|block_structure": \[)(\d+)', text)
        self.block = int(block[1]) if block else 1

    def with_precisions(self, job: AutoSettingsJob) -> AutoSettingsJob:
        """The job with this checkpoint's precisions where it gives none."""
        settings = job.serving
        if self.positions and settings.input_tokens + settings.output_tokens > self.positions:
            raise Refused(f"the model has {self.positions:,} positions, fewer than a request's tokens in and out")
        weights = settings.weights or self.weights
        if not weights:
            raise Refused("the checkpoint's quant_method is not priced; give serving.weights to plan for another")
        kv_cache = settings.kv_cache or ("fp8" if self.has_fp8_cache else "bf16")
        return job.changed("serving", weights=weights, kv_cache=kv_cache)


def _add_command(job: AutoSettingsJob, model: Architecture, checkpoint: Checkpoint, best: Deployment) -> list[str]:
    """Returns what the user must do besides running it."""
    settings = job.serving
    is_vllm = settings.engine == "vllm"
    notes = []
    name = job.model.config.get("_name_or_path") if job.model.config else job.model.id
    if name and (file := job.model.config_file()):
        name = file.parent if file.name == "config.json" else None
    options = []
    if settings.weights in _DTYPES and checkpoint.weights in _DTYPES:
        options += ["--dtype", _DTYPES[settings.weights]]
    elif settings.weights == "fp8" and checkpoint.weights in _DTYPES:
        options += ["--quantization", "fp8_per_tensor" if is_vllm else "fp8"]
    elif settings.weights != checkpoint.weights:
        name = None
    if not name:
        stored_as = checkpoint.weights if options else settings.weights
        notes.append(f"Replace MODEL with the name or the folder of a checkpoint of this model in {stored_as}.")
    elif job.model.revision:
        options += ["--revision", job.model.revision]
    if settings.kv_cache == "fp8":
        options += ["--kv-cache-dtype", "fp8_e4m3"]
    elif checkpoint.has_fp8_cache:
        options += ["--kv-cache-dtype", "bfloat16"]
    if best.ep > 1:
        options += ["--enable-expert-parallel"] if is_vllm else ["--ep-size", str(best.ep)]

    # vLLM would spread the experts over its data-parallel ranks, so these would be no replicas.
    per_node = job.auto_settings.devices_per_node
    is_one_server = best.devices <= per_node and not (is_vllm and model.experts)
    if best.replicas > 1 and not is_one_server:
        notes.append(f"Start it {best.replicas} times, each on its own GPUs and port, behind a load balancer.")
    nodes = math.ceil(best.tp * best.pp / per_node)
    if nodes > 1:
        address = "--master-addr, and on all but the first --headless" if is_vllm else "--dist-init-addr"
        notes.append(f"One server has {nodes} nodes. Run it on each, with --node-rank and {address}.")
    sizes = {"tp": best.tp, "pp": best.pp, "dp": best.replicas if is_one_server else 1, "nodes": nodes}
    values: dict[str, Any] = {key: size for key, size in sizes.items() if size > 1 or key == "tp"}
    values["running"] = math.ceil(best.users / best.replicas)
    values["chunk"], _, values["fraction"] = engine_defaults(job)
    # An engine does not start unless its cache holds the longest request.
    request = settings.input_tokens + settings.output_tokens + _SPARE_TOKENS
    longest = max(best.kv_tokens // best.replicas // 2, values["running"] * request // 2, request)
    values["context"] = min(checkpoint.positions or 2 * request, longest)
    words = ["vllm", "serve"] if is_vllm else ["sglang", "serve", "--model-path"]
    words.append(str(name or "MODEL"))
    for key, value in values.items():
        words += [_FLAGS[key][0 if is_vllm else 1], str(value)]
    best.command = shlex.join([*words, *options])
    return notes


def plan(job: AutoSettingsJob, run_dir: Path) -> AutoSettingsResult:
    config = read_config(job.model)
    model, notes = architecture_of(config)
    if model.task_outputs:
        raise Refused("this model has a task's head and writes no tokens, so serving it cannot be planned")
    if model.recurrent_layers and job.serving.engine == "sglang":
        raise Refused("SGLang's pool for the states of recurrent layers is not modelled; use serving.engine=vllm")
    checkpoint = Checkpoint(config)
    job = checkpoint.with_precisions(job)
    if job.serving.devices is None and job.serving.users is None:
        job = job.changed("serving", devices=job.auto_settings.devices_per_node)
    search = _Search(job, model, checkpoint)
    memory_gib = job.device.memory_gib or 0
    result = AutoSettingsResult(search.calibration.calibrated, memory_gib, memory_gib, model.parameters)
    result.notes = [*search.calibration.notes, *notes]
    if not search.meets_limits.any():
        result.remedies = list(_remedies(job, model, checkpoint))
        cause = "no deployment keeps the limits" if search.fits.any() else "the weights and the cache do not fit"
        raise Failed(cause, result)
    write_text(run_dir / LAYOUTS_FILE, csv_text(search.curves()))
    result.best = search.best()
    result.notes += _add_command(job, model, checkpoint, result.best)
    return result


def _layouts(job: AutoSettingsJob, model: Architecture, checkpoint: Checkpoint) -> Iterator[tuple[int, int, int]]:
    """Each tp, pp and ep that the engines accept. They pad the vocabulary to a multiple of 64."""
    widths = math.gcd(model.heads, model.ffn, 64 * math.ceil(model.vocab / 64), job.linked_devices)
    for tp in divisors(widths):
        if model.kv_heads % tp and tp % model.kv_heads:
            continue
        for ep in {1, tp} if model.experts and model.experts % tp == 0 else {1}:
            # A block of quantised weights cannot be split.
            if tp == ep or (model.expert_ffn or model.ffn) % (tp * checkpoint.block) == 0:
                yield from ((tp, pp, ep) for pp in range(1, min(model.layers, _MAX_PP) + 1))


class _Search:
    """Each array has an entry for each layout of a replica with each number of its users."""

    def __init__(self, job: AutoSettingsJob, model: Architecture, checkpoint: Checkpoint) -> None:
        self._job = job
        self.calibration = stored.calibration_for(job, model)
        settings = job.serving
        _, most_running, _ = engine_defaults(job)
        layouts = list(_layouts(job, model, checkpoint))
        tp, pp, ep = np.repeat(layouts, most_running, axis=0).T
        each = np.tile(np.arange(1, most_running + 1), len(layouts))
        replica = Replica(tp, pp, ep, each, settings.input_tokens, settings.output_tokens)
        self._prices = ServingPrices(job, model, replica, self.calibration.coefficients)
        if settings.users:
            replicas = np.ceil(settings.users / each).astype(int)
        else:
            replicas = np.maximum(settings.devices // (tp * pp), 1)
        users = np.minimum(each * replicas, settings.users or math.inf).astype(int)
        self.columns = {"devices": tp * pp * replicas, "tp": tp, "pp": pp, "ep": ep, "replicas": replicas}
        self.columns.update({name: self._prices.figures[name] for name in _LIMITS}, users=users)
        self.columns["kv_tokens"] = self._prices.figures["kv_tokens"].astype(int) * replicas
        self.columns["output_tok_s"] = self._prices.figures["output_tok_s"] * users / each
        # No request is ever put out of the cache, even if all are at their ends together.
        self.fits = each <= self._prices.sequences_held(settings.input_tokens + settings.output_tokens)
        self.fits &= self.columns["devices"] <= (settings.devices or math.inf)
        # The users are spread evenly, and no node is shared with a replica that needs another node too.
        self.fits &= replicas * each - users < replicas
        node = job.auto_settings.devices_per_node
        self.fits &= (self.columns["devices"] <= node) | (np.gcd(tp * pp, node) == np.minimum(tp * pp, node))
        self.meets_limits = self.fits.copy()
        for name in _LIMITS:
            self.meets_limits &= self.columns[name] <= (getattr(settings, name) or math.inf)

    def best(self) -> Deployment:
        settings = self._job.serving
        # The last key decides first.
        keys = [-self.columns["output_tok_s"]]
        if settings.users:
            keys.append(self.columns["devices"])
        elif settings.tpot_ms or settings.ttft_ms:
            keys.append(-self.columns["users"])
        index = np.lexsort([*keys, ~self.meets_limits])[0]
        best = Deployment(**{name: column[index].item() for name, column in self.columns.items()})
        for part, size in self._prices.memory.items():
            best.memory_gib[part] = float(np.broadcast_to(size, self.fits.shape)[index] / GIB)
        stored.add_ranges(best, {name: self.calibration.range_factors[name] for name in _LIMITS})
        if (price := settings.price_per_device_hour) is not None:
            best.cost_per_million_tokens = 1e6 * price * best.devices / (3600 * best.output_tok_s)
        return best

    def curves(self) -> list[Any]:
        """A table of each layout that fits, at loads that double."""
        is_shown = np.log2(np.ceil(self.columns["users"] / self.columns["replicas"])) % 1 == 0
        columns = {**self.columns, "meets_limits": self.meets_limits}
        shown = [column[self.fits & is_shown].tolist() for column in columns.values()]
        return [list(columns), *zip(*shown, strict=True)]


def _remedies(job: AutoSettingsJob, model: Architecture, checkpoint: Checkpoint) -> Iterator[str]:
    """Overrides that a new search has checked: smaller formats or more GPUs, and then the limits that can be kept."""
    settings = job.serving
    for name, value in (("kv_cache", "fp8"), ("weights", "fp8"), ("weights", "int4")):
        if _Search(job.changed("serving", **{name: value}), model, checkpoint).meets_limits.any():
            yield f"serving.{name}={value}"
    unbounded = _Search(job.changed("serving", devices=None, users=settings.users or 1), model, checkpoint)
    if unbounded.meets_limits.any():
        yield f"serving.devices={unbounded.best().devices}"
    search = _Search(job, model, checkpoint)
    if not search.fits.any():
        search = unbounded
    excess = {name: search.columns[name] / (getattr(settings, name) or math.inf) for name in _LIMITS}
    nearest = np.lexsort((np.maximum(*excess.values()), ~search.fits))[0]
    missed = [name for name in _LIMITS if excess[name][nearest] > 1]
    words = [f"serving.{name}={math.ceil(search.columns[name][nearest])}" for name in missed]
    if search is unbounded:
        words.append(f"serving.devices={search.columns['devices'][nearest]}")
    if search.fits.any() and not search.meets_limits.any():
        yield " ".join(words)
