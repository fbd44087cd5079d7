"""An auto-settings job's settings, and what can be said of it without running it."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from runner.errors import Refused
from runner.formats.files import absolute
from runner.formats.typed import Amount, Count, FromZero, Range
from runner.stages.auto_settings import result
from runner.stages.auto_settings.frameworks import FRAMEWORKS, Framework, Loss, Traffic
from runner.stages.job import NOT_READ_YET, Job
from runner.workload.known_devices import shipped_devices
from runner.workload.model.architecture import ALL_LINEAR, target_names
from runner.workload.settings import DeviceSettings, ModelSettings

# A type checker cannot follow choices that come from a dictionary.
FrameworkName: Any = Literal[tuple(FRAMEWORKS)]

Parallelism = Literal["tp", "sp", "pp", "vpp", "cp", "ep"]
Recompute = Literal["none", "selective", "partial", "full"]
Saver = Literal["recompute-activation-function", "recompute-norm", "swap-attention", "reuse-fp32-param"]
Method = Literal["full", "lora", "qlora"]
Precision = Literal["bf16", "fp16", "fp8", "mxfp8", "nvfp4"]
Module = Literal["layernorm", "moe_act", "mla_up_proj", "mlp", "moe"]
Engine = Literal["vllm", "sglang", "trtllm"]
Weights = Literal["bf16", "fp16", "fp32", "fp8", "int8", "int4", "mxfp4", "nvfp4"]
KvCache = Literal["bf16", "fp16", "fp32", "fp8"]

FIGURES = ("memory_gib", "peak_tflops", "memory_gb_s", "node_link_gb_s", "network_gb_s")
_FINE_TUNERS_BATCH = 16
_FOR_TABLES = ("runs", "workload", "devices_per_node", "task", "method", "lora_rank", "lora_targets", "precision")
_FOR_SERVING = ("task", "workload", "runs", "devices_per_node", "calibration")
_FOR_MEASURING = ("task", "devices", "seq_len")
_NOT_FOR_TORCH = ("memory.master_weights", "memory.loss", "memory.fused_kernels", "memory.overlap")
_DEVICE_EXAMPLE = """\
  name: my_gpu
  memory_gib: 24        # as the driver reports it
  peak_tflops: 165      # dense bf16
  memory_gb_s: 1008
  node_link_gb_s: 32    # one direction
  network_gb_s: 12.5"""


@dataclass(frozen=True)
class MemorySettings:
    """What a training framework offers, and how it spends memory. The defaults are Megatron's."""

    framework: FrameworkName = "megatron"
    # What the allocator may reserve on one device: the device's memory less `runtime_gib` if not given.
    cap_gib: float | None = None
    # The share of the cap that is kept free.
    margin: Amount = 0.05
    # What the driver's context and the collectives' buffers take outside the allocator.
    runtime_gib: Amount = 3.0
    # A file that `calibrate` or `measure_device` wrote.
    calibration: str | None = None
    # The kinds of parallelism on offer, beside data parallelism.
    parallelism: list[Parallelism] = field(default_factory=lambda: list(get_args(Parallelism)))
    # The ZeRO stages on offer. A table with no such column takes the first.
    zero: list[int] = field(default_factory=lambda: [1, 0])
    recompute: list[Recompute] = field(default_factory=lambda: list(get_args(Recompute)))
    # Whether one count serves every stage's chunks, or each stage is given its own.
    recompute_count: Literal["shared", "per_stage"] = "shared"
    # `ends`: stages are equal but for the first and last. `cost`: the framework cuts by cumulative cost.
    stage_split: Literal["ends", "cost"] = "ends"
    # Bytes for each parameter. The optimizer's include the float32 copy of the weights.
    weight_bytes: Amount = 2.0
    gradient_bytes: Amount = 4.0
    optimizer_bytes: Amount = 12.0
    # The others are bitsandbytes' optimizers, for `memory=fsdp` without sharding.
    optimizer: Literal["adamw", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"] = "adamw"
    # What the optimizer's step takes for a moment, for each parameter that it updates.
    optimizer_step_bytes: Amount = 0.0
    # False for training purely in 16 bits: no float32 copy, and 16-bit gradients and moments.
    master_weights: bool = True
    # On float32 logits, in one kernel on the stored logits, or on a few rows at a time. By default the framework's own.
    loss: Loss | None = None
    # Bytes for each logit at the peak of the framework's own loss, before calibration.
    logit_bytes: Annotated[float, Range(1)] = 4.0
    # Whether norms and rotary embeddings are fused kernels. As the framework has them if not given.
    fused_kernels: bool | None = None
    # Which of `gradients`, `weights` and `tp` are sent while the device computes. The framework's choice if not given.
    overlap: list[Traffic] | None = None
    # MindSpeed's memory savers, by the names of their flags.
    savers: list[Saver] = field(default_factory=list)
    # Without it the attention scores are kept, unless they are recomputed.
    flash_attention: bool = True
    # For `memory=torch`: autocast over float32 weights, as `profile.mixed_precision` does.
    mixed_precision: Literal["no", "bf16"] = "no"

    def __post_init__(self) -> None:
        if self.margin >= 1:
            raise ValueError(f"margin is a share of the cap, such as 0.05, so it cannot be {self.margin:g}")
        if self.cap_gib is not None and self.cap_gib <= 0:
            raise ValueError(f"cap_gib must be above 0, not {self.cap_gib:g}")
        if not self.zero or not set(self.zero) <= {0, 1, 2, 3}:
            raise ValueError("zero must list stages from 0 to 3")
        if self.savers and not FRAMEWORKS[self.framework].has_savers:
            raise ValueError(f"savers are MindSpeed's, and {self.framework} has none")
        if self.optimizer != "adamw" and (self.framework != "fsdp" or 0 not in self.zero):
            raise ValueError(f"optimizer {self.optimizer} cannot be sharded: it needs memory=fsdp, and ZeRO stage 0")
        if not self.recompute:
            raise ValueError("recompute must list at least one kind")


@dataclass(frozen=True)
class Pin:
    # Whatever is pinned is not searched.
    dp: Count | None = None
    tp: Count | None = None
    pp: Count | None = None
    vpp: Count | None = None
    cp: Count | None = None
    ep: Count | None = None
    expert_tp: Count | None = None
    sp: bool | None = None
    mbs: Count | None = None
    microbatches: Count | None = None
    zero: FromZero | None = None
    recompute: Recompute | None = None
    # How many layers each stage recomputes; a stage with fewer recomputes all.
    recompute_layers: FromZero | None = None
    # Megatron's `--recompute-modules`: any of `layernorm`, `moe_act`, `mla_up_proj`, `mlp` and `moe`.
    recomputed_modules: list[Module] | None = None
    stage_layers: list[int] | None = None

    def __post_init__(self) -> None:
        if self.stage_layers is not None and min(self.stage_layers, default=0) < 1:
            raise ValueError("stage_layers must give each stage at least one layer")
        if self.recompute_layers is not None and self.recompute not in (None, "partial"):
            raise ValueError(f"recompute_layers cannot be pinned together with recompute={self.recompute}")
        if self.recomputed_modules and (self.recompute_layers or self.recompute not in (None, "selective")):
            raise ValueError("recomputed_modules is selective recomputing, so no whole layers can be recomputed too")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}


@dataclass(frozen=True)
class AutoSettings:
    task: Literal["plan", "score", "calibrate", "measure"] = "plan"
    # For serving, the request is under `serving`.
    workload: Literal["training", "serving"] = "training"
    devices: Annotated[int, Range(1, 2**20)] = 8
    devices_per_node: Count = 8
    seq_len: Annotated[int, Range(2, 2**27)] = 4096
    # Sequences in one optimizer step, over all devices. For LoRA, QLoRA or one device under the Trainer, it is 16.
    global_batch: Annotated[int, Range(1, 2**20)] = 256
    # Train all weights, or adapters on frozen weights, or adapters on weights quantised to NF4.
    method: Method = "full"
    lora_rank: Annotated[int, Range(1, 2**16)] = 16
    # Names of linear modules, as PEFT takes them.
    lora_targets: str | list[str] = ALL_LINEAR
    # Of the layers' matrix products.
    precision: Precision = "bf16"
    # The tokens of the whole training, which give `best.days`; with a price they give `best.cost`.
    tokens: Annotated[float, Range(1)] | None = None
    price_per_device_hour: Amount | None = None
    pin: Pin = field(default_factory=Pin)
    # A table of layouts to score, or of measured runs to calibrate on.
    runs: str | None = None

    def __post_init__(self) -> None:
        if self.reads_table and not self.runs:
            raise ValueError("runs is needed: a table of layouts")
        if not target_names(self.lora_targets):
            raise ValueError(f"lora_targets must name a module, or be {ALL_LINEAR}")
        if self.price_per_device_hour is not None and self.tokens is None:
            raise ValueError("price_per_device_hour gives a cost only together with auto_settings.tokens")

    @property
    def reads_table(self) -> bool:
        return self.task in ("score", "calibrate")


@dataclass(frozen=True)
class ServingSettings:
    # The GPUs that there are, or the users at once to find the fewest GPUs for. With neither, it is one node.
    devices: Annotated[int, Range(1, 2**20)] | None = None
    users: Annotated[int, Range(1, 2**27)] | None = None
    # A request's mean lengths.
    input_tokens: Annotated[int, Range(1, 2**27)] = 1000
    output_tokens: Annotated[int, Range(2, 2**27)] = 300
    # The limits on the mean time to the first token, and for each further one.
    ttft_ms: Annotated[float, Range(1)] | None = None
    tpot_ms: Annotated[float, Range(1)] | None = None
    engine: Engine = "vllm"
    # The checkpoint's if not given.
    weights: Weights | None = None
    kv_cache: KvCache | None = None
    # vLLM's `--gpu-memory-utilization` (0.92), or SGLang's `--mem-fraction-static` (by the GPU's memory).
    memory_fraction: float | None = None
    price_per_device_hour: Amount | None = None
    # A table of runs to score, or to calibrate on.
    runs: str | None = None

    def __post_init__(self) -> None:
        if self.memory_fraction is not None and not 0 < self.memory_fraction <= 1:
            raise ValueError(f"memory_fraction is a share, such as 0.9, so it cannot be {self.memory_fraction:g}")


def _is_fine_tuning(read: Callable[[str], Any]) -> bool:
    task, method, devices = (str(read(f"auto_settings.{name}")) for name in ("task", "method", "devices"))
    return task == "plan" and (method in ("lora", "qlora") or devices == "1")


@dataclass(frozen=True, kw_only=True)
class AutoSettingsJob(Job):
    result_type = result.AutoSettingsResult
    run_files = (*result.PLAN_FILES, result.PREDICTIONS_FILE, result.CALIBRATION_FILE)

    device: DeviceSettings = field(default_factory=DeviceSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    memory: MemorySettings = field(default_factory=MemorySettings)
    auto_settings: AutoSettings = field(default_factory=AutoSettings)
    serving: ServingSettings = field(default_factory=ServingSettings)

    @classmethod
    def implied_groups(cls, read: Callable[[str], Any]) -> dict[str, str]:
        return {"memory": "fsdp"} if _is_fine_tuning(read) else {}

    @classmethod
    def implied_settings(cls, read: Callable[[str], Any]) -> dict[str, Any]:
        framework = FRAMEWORKS.get(str(read("memory.framework")))
        if not (framework and framework.has_adapters and _is_fine_tuning(read)):
            return {}
        parts = [read(f"auto_settings.{name}") for name in ("devices", "pin.mbs", "pin.microbatches")]
        smallest = math.prod(int(part) for part in map(str, parts) if part.isdecimal()) or 1
        return {"auto_settings.global_batch": math.ceil(_FINE_TUNERS_BATCH / smallest) * smallest}

    @property
    def hardware(self) -> str:
        return self.device.name or self.device.backend

    @property
    def is_serving(self) -> bool:
        return self.auto_settings.workload == "serving"

    @property
    def software(self) -> str:
        """What a calibration is for. One calibration holds all serving engines."""
        return "serving" if self.is_serving else self.memory.framework

    @property
    def is_on_cpu(self) -> bool:
        return bool(self.device.backend == "cpu")

    @property
    def has_figures(self) -> bool:
        return all(getattr(self.device, name) for name in FIGURES)

    @property
    def framework(self) -> Framework:
        return FRAMEWORKS[self.memory.framework]

    @property
    def loss(self) -> Loss:
        return self.memory.loss or self.framework.losses[0]

    @property
    def fused_kernels(self) -> bool:
        return self.framework.fused_kernels if self.memory.fused_kernels is None else self.memory.fused_kernels

    @property
    def overlap(self) -> tuple[Traffic, ...]:
        return self.framework.overlap if self.memory.overlap is None else tuple(self.memory.overlap)

    @property
    def is_frozen(self) -> bool:
        return self.auto_settings.method != "full"

    @property
    def linked_devices(self) -> int:
        """Those that the fast links join. The time model calls them a node, even where they fill a rack."""
        return self.device.linked_devices or self.auto_settings.devices_per_node

    @property
    def peak_tflops(self) -> float:
        """In the job's precision."""
        return self.device.low_precision_tflops.get(self.auto_settings.precision, self.device.peak_tflops or 0)

    @property
    def cap_gib(self) -> float:
        return self.memory.cap_gib or (self.device.memory_gib or 0) - self.memory.runtime_gib

    @property
    def limit_gib(self) -> float:
        return self.cap_gib * (1 - self.memory.margin)

    def changed(self, section: str, **values: Any) -> "AutoSettingsJob":
        return dataclasses.replace(self, **{section: dataclasses.replace(getattr(self, section), **values)})

    def with_figures(self, found: DeviceSettings) -> "AutoSettingsJob":
        """A figure that the job gives itself stays."""
        given = {name: value for name in (*FIGURES, "low_precision_tflops") if (value := getattr(self.device, name))}
        return dataclasses.replace(self, device=dataclasses.replace(found, **given))

    def describe(self) -> list[str]:
        settings = self.auto_settings
        where = f"{self.software} on {self.hardware}"
        if settings.reads_table:
            if self.framework.is_measured:
                raise Refused("memory=torch measures a real model, and a table describes none: choose a framework")
            return [f"{settings.task} {absolute(settings.runs or '')} for {where}, unless a row names its device"]
        if settings.task == "measure":
            if not self.framework.is_measured:
                raise Refused("measure_device times plain PyTorch, so it needs memory=torch; its file serves all")
            return [f"time cut-down models on {self.hardware} × {settings.devices}, at {settings.seq_len:,} tokens"]
        if not self.model.is_transformer:
            raise Refused("auto-settings needs a transformer: model=llama3_8b, model=hf model.id=..., or model.config")
        if self.is_serving:
            if {self.serving.engine, self.serving.weights, self.serving.kv_cache} & {"trtllm", "fp32"}:
                raise Refused("a plan is for vllm or sglang in 16 bits or fewer; trtllm and fp32 are for tables")
            lengths = f"{self.serving.input_tokens:,} tokens in and {self.serving.output_tokens:,} out"
            return [f"{self.serving.engine} on {self.hardware}, for requests of {lengths}"]
        self.check_method()
        self._check_pins()
        batch = f"{settings.global_batch:,} sequences of {settings.seq_len:,} tokens a step"
        if not self.has_figures and (self.device.backend == "auto" or self.memory.calibration):
            return [f"{NOT_READ_YET}the device's specifications", batch]
        self.check_device()
        return [f"{where} × {settings.devices:,}, within {self.cap_gib:.3g} GiB each", batch]

    def check_method(self) -> None:
        settings, framework = self.auto_settings, self.framework
        name = self.memory.framework
        if self.is_frozen and not framework.has_adapters:
            raise Refused(f"method={settings.method} is priced for memory=fsdp and deepspeed, not {name}")
        if settings.task == "plan" and settings.precision not in framework.precisions:
            offered = ", ".join(framework.precisions)
            raise Refused(f"precision cannot be {settings.precision}: {name} is priced in {offered}")
        if settings.task == "plan" and settings.precision == "fp16" and not self.memory.master_weights:
            raise Refused("fp16 needs master weights, since small updates vanish in its range; choose bf16")

    def check_device(self, called: str | None = None) -> None:
        """`called` is how the message names the device."""
        if not self.has_figures and not (self.framework.is_measured and self.memory.cap_gib):
            cap = " With memory=torch, memory.cap_gib is enough." if self.framework.is_measured else ""
            raise Refused(
                f"{called or f'device={self.hardware}'} has no hardware specifications; choose one of "
                f"{', '.join(shipped_devices())}, or run job=measure_device.{cap} "
                f"Or describe it in a job file:\ndevice:\n{_DEVICE_EXAMPLE}"
            )
        if self.cap_gib <= 0:
            raise Refused("memory.runtime_gib leaves nothing of the device's memory")
        precision = self.auto_settings.precision
        offered = ("bf16", "fp16", *self.device.low_precision_tflops)
        if precision not in offered:
            raise Refused(f"{self.hardware} has no {precision}, only {', '.join(offered)}")

    def own_files(self) -> tuple[str, ...]:
        if self.auto_settings.task == "plan":
            return result.PLAN_FILES
        if self.auto_settings.task == "score":
            return (result.PREDICTIONS_FILE,)
        return (result.PREDICTIONS_FILE, result.CALIBRATION_FILE)

    def _check_pins(self) -> None:
        pins, memory = self.auto_settings.pin.given(), self.memory
        offered: dict[str, Any] = {"zero": memory.zero, "recompute": memory.recompute}
        for name in set(get_args(Parallelism)) - set(memory.parallelism):
            offered[name] = [False if name == "sp" else 1]
        if "partial" not in memory.recompute:
            offered["recompute_layers"] = [0]
        if "ep" in offered:
            offered["expert_tp"] = [1]
        if pins.get("recomputed_modules") and not self.framework.recomputes_modules:
            raise Refused(f"auto_settings.pin.recomputed_modules: {memory.framework} recomputes no named modules")
        for name, value in pins.items():
            if name in offered and value not in offered[name]:
                choices = ", ".join(str(choice).lower() for choice in offered[name])
                raise Refused(f"auto_settings.pin.{name} cannot be {value}: {memory.framework} offers only {choices}")
        if "stage_layers" in pins and (memory.stage_split == "cost" or "pp" not in memory.parallelism):
            raise Refused(f"auto_settings.pin.stage_layers: {memory.framework} lets nobody choose its stages")

    def input_files(self) -> dict[str, Path]:
        named = {"auto_settings.runs": self.auto_settings.runs, "memory.calibration": self.memory.calibration}
        return {**self.model.input_files(), **{name: absolute(path) for name, path in named.items() if path}}

    def why_unread(self, key: str) -> str | None:
        settings = self.auto_settings
        section, _, name = key.partition(".")
        if section == "serving" and not self.is_serving:
            return "only the serving jobs read it"
        if self.is_serving and section in ("memory", "auto_settings") and name not in _FOR_SERVING:
            return "it is for training; see the settings under serving"
        if settings.reads_table and (section == "model" or (section == "auto_settings" and name not in _FOR_TABLES)):
            return "the table's columns say that"
        if settings.task == "measure" and section == "auto_settings" and name not in _FOR_MEASURING:
            return "measuring chooses its own batches"
        if settings.task in ("calibrate", "measure") and key == "memory.calibration":
            return "calibrating starts afresh"
        if key == "memory.mixed_precision" and not self.framework.is_measured:
            return "only memory=torch reads it"
        if self.framework.is_measured and key in _NOT_FOR_TORCH:
            return "memory=torch measures the built-in training loop as it is"
        if settings.task == "plan" and name.startswith("lora_") and not self.is_frozen:
            return "it needs auto_settings.method=lora or qlora"
        if settings.task == "plan" and key == "auto_settings.runs":
            return "only score_layouts and calibrate read it"
        return None
