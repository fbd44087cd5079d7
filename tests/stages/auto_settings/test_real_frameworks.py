"""The written settings in the frameworks themselves: parsed by each, and trained with where the CPU can do that."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from support import PROGRAMS, plan, skip_or_fail

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]

TINY = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128}
TINY.update(num_attention_heads=4, vocab_size=64)
MEGATRON = [
    "model=llama3_70b auto_settings.devices=64",
    "model=llama3_70b auto_settings={devices:64,precision:fp16,pin:{tp:4,pp:4,vpp:2,cp:2,recompute_layers:16}}",
    "model=llama3_70b device=b200 auto_settings={devices:64,precision:mxfp8,pin:{zero:3}}",
    "model=llama3_70b device=gb300 auto_settings={devices:64,precision:nvfp4,pin:{pp:8,vpp:3}}",
    "model=llama3_8b memory.master_weights=false auto_settings={devices:8,pin:{tp:1,pp:4,stage_layers:[7,9,9,7]}}",
    "model=llama3_8b memory.flash_attention=false auto_settings={devices:8,pin:{recompute:selective}}",
    "model=mixtral_8x7b auto_settings={devices:64,pin:{tp:2,ep:8,expert_tp:1}}",
    "model=deepseek_v3 auto_settings={devices:1024,global_batch:8192,precision:fp8,pin:{tp:2,pp:8,vpp:4,ep:64}}",
    "model=deepseek_v3 device=gb200 auto_settings={devices:256,global_batch:2048,precision:mxfp8,pin:{pp:4,vpp:4}}",
]
TORCHTITAN = [
    "model=llama3_8b auto_settings={devices:8,pin:{recompute:selective}}",
    "model=llama3_70b auto_settings={devices:128,precision:fp8,pin:{tp:4,cp:2,pp:4,vpp:3}}",
    "model=llama3_70b device=b200 auto_settings={devices:64,precision:mxfp8}",
]


@pytest.fixture
def frameworks(shell, tmp_path_factory):
    folder = Path(sys.prefix, "frameworks")
    if not (folder / "installed").exists():
        skip_or_fail("the training frameworks are not installed; `make test-slow` does that")
    # They are installed without bytecode, since most of their files are never imported.
    shell.env.pop("PYTHONDONTWRITEBYTECODE", None)
    # DeepSpeed compiles an extension, which takes over a minute.
    shell.env.update(
        PYTHONPATH=f"{folder}:{PROGRAMS}", TORCH_EXTENSIONS_DIR=str(tmp_path_factory.getbasetemp() / "extensions")
    )


def execute(shell, *words):
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, cwd=shell.folder, env=shell.env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-5000:]


def plans(shell, framework, cases):
    for number, words in enumerate(cases):
        folder = shell.folder / str(number)
        folder.mkdir()
        yield plan(folder, "job=auto_settings", f"memory={framework}", *words.split()).best, folder / "settings"


def devices_of(layout):
    return layout.dp * layout.tp * layout.cp * layout.pp


def test_megatron_derives_the_planned_layout_from_the_flags(shell, frameworks):
    planned, words = list(plans(shell, "megatron", MEGATRON)), []
    for (best, folder), case in zip(planned, MEGATRON, strict=True):
        words += [devices_of(best), 10 if "device=" in case else 9, folder]
    execute(shell, PROGRAMS / "parse_megatron.py", *words)
    for best, folder in planned:
        parsed = json.loads((folder / "parsed.json").read_text())
        assert parsed == {"dp": best.dp, "vpp": best.vpp, "stage_layers": best.stage_layers}


EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
LLAMA_31 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = [
    {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": {**LLAMA_31, "original_max_position_embeddings": 8192}},
    {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    {"model_type": "mistral", "rms_norm_eps": 1e-5},
    {"model_type": "qwen2"},
    {"model_type": "qwen3", "head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    {"model_type": "qwen3_moe", "num_experts": 4, **EXPERTS},
    {"model_type": "deepseek_v3", "n_routed_experts": 16, "n_shared_experts": 1, "first_k_dense_replace": 1}
    | {"num_key_value_heads": 4, **EXPERTS, **LATENT, "num_experts_per_tok": 4},
]


def test_megatron_builds_the_model_that_transformers_builds(shell, frameworks):
    models, words = [], []
    for number, family in enumerate(FAMILIES):
        config = {**TINY, "num_key_value_heads": 2, "vocab_size": 128, "max_position_embeddings": 16384, **family}
        path = shell.write(f"{number}/config.json", json.dumps(config))
        request = ["model=hf", f"model.id={path}", "memory=megatron", "auto_settings={devices: 1, seq_len: 64}"]
        assert not any("cannot express" in note for note in plan(path.parent, "job=auto_settings", *request).notes)
        models.append(transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config)))
        words += [1, 9, path.parent / "settings"]
    execute(shell, PROGRAMS / "parse_megatron.py", *words)
    for number, model in enumerate(models):
        built, config = json.loads((shell.folder / f"{number}/settings/model.json").read_text()), model.config
        assert (built["parameters"], built["epsilon"]) == (model.num_parameters(), config.rms_norm_eps), number
        assert built["frequencies"] == pytest.approx(model.model.rotary_emb.inv_freq.tolist(), rel=1e-5), number
        assert built["normalises_topk"] == getattr(config, "norm_topk_prob", True), number
        assert built["router_scale"] == getattr(config, "routed_scaling_factor", None), number


def test_torchtitan_derives_the_planned_layout_from_the_config(shell, frameworks):
    planned = list(plans(shell, "torchtitan", TORCHTITAN))
    execute(shell, PROGRAMS / "parse_torchtitan.py", *(word for best, at in planned for word in (devices_of(best), at)))
    for best, folder in planned:
        parsed = json.loads((folder / "parsed.json").read_text())
        assert (parsed["dp"], parsed["recompute"]) == (best.dp, best.recompute)
        sizes = [sum(name.startswith("layers.") for name in chunk) for chunk in parsed["chunks"]]
        assert best.pp == 1 or [sum(sizes[stage :: best.pp]) for stage in range(best.pp)] == best.stage_layers


def train(shell, devices, *words):
    if not (shell.folder / "model").exists():
        transformers.set_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**TINY))
        model.save_pretrained(shell.folder / "model")
    sizes = f"auto_settings={{devices: {devices}, seq_len: 16, global_batch: 8, pin: {{mbs: 2, recompute: full}}}}"
    plan(shell.folder, "job=auto_settings", "model=hf", f"model.id={shell.folder / 'model'}", sizes, *words)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "accelerate.commands.launch", "--config_file", "settings/accelerate.yaml"]
    execute(shell, *launch, "--main_process_port", port, PROGRAMS / "train_as_planned.py", "model", "settings")
    seen = json.loads((shell.folder / "seen.json").read_text())
    assert seen["sequences_a_step"] == 8 and seen["losses"][-1] < seen["losses"][0]
    return seen


@pytest.mark.parametrize(
    ("words", "module"),
    [
        ("memory.master_weights=false memory.optimizer=adamw_8bit", "Linear"),
        ("auto_settings.method=lora auto_settings.lora_targets=[q_proj,v_proj]", "PeftModelForCausalLM"),
        ("auto_settings.method=qlora", "Linear4bit"),
    ],
)
def test_the_trainer_learns_on_one_device(shell, words, module):
    assert module in train(shell, 1, "memory=fsdp", *words.split())["modules"]


@pytest.mark.parametrize(
    ("words", "distributed"),
    [
        ("memory=fsdp auto_settings.pin.zero=0", "MULTI_CPU"),
        # On the CPU, accelerate takes FSDP's settings and then trains with DDP.
        ("memory=fsdp auto_settings.pin.zero=3", "MULTI_CPU"),
        ("memory=deepspeed auto_settings.pin.zero=2", "DEEPSPEED"),
        ("memory=deepspeed auto_settings.pin.zero=3 auto_settings.method=lora", "DEEPSPEED"),
    ],
)
def test_the_trainer_learns_on_two_ranks(shell, frameworks, words, distributed):
    assert train(shell, 2, *words.split())["distributed"] == distributed


def test_deepspeed_offloads_float32_state_also_without_master_weights(shell, frameworks):
    words = ["job=auto_settings", "memory=deepspeed", "device=rtx_4090", "memory.master_weights=false"]
    best = plan(shell.folder, *words, "auto_settings={devices: 1, seq_len: 1024}").best
    program = """
        from deepspeed.runtime.config import DeepSpeedConfig
        config = DeepSpeedConfig("settings/deepspeed.json")
        zero = config.zero_config
        print(zero.stage, zero.offload_optimizer.device, config.bfloat16_config.bf16_optimizer_states)
    """
    assert shell.python(program).splitlines()[-1] == f"{best.zero} cpu False"


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_vision_tower_is_loaded_and_not_trained(shell, method):
    text = {**TINY, "model_type": "llama"}
    tower = {"model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlavaConfig(text_config=text, vision_config={**tower, "num_hidden_layers": 2})
    transformers.set_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(shell.folder / "model")
    seen = train(shell, 1, f"auto_settings.method={method}")
    assert "CLIPAttention" in seen["modules"]
    assert all("language_model" in path or "lm_head" in path for path in seen["trained"])


def test_an_mxfp4_checkpoint_is_trained_in_16_bits(shell):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 64, "head_dim": 8}
    config = transformers.GptOssConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, num_local_experts=4)
    transformers.set_seed(0)
    weights = transformers.GptOssForCausalLM(config).state_dict()
    for path in [path for path in weights if path.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(path).shape
        weights[f"{path}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{path}_scales"] = torch.full((experts, outputs, inputs // 32), 120, dtype=torch.uint8)
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(shell.folder / "model")
    safetensors.torch.save_file(weights, shell.folder / "model" / "model.safetensors")
    seen = train(shell, 1, "auto_settings.method=lora")
    assert "GptOssExperts" in seen["modules"] and "torch.uint8" not in seen["types"]
    assert json.loads((shell.folder / "settings/dequantization.json").read_text())["dequantize"]
