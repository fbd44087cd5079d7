"""Plans for serving, their commands, and tables of serving runs."""

import json
import shlex

import pytest
from support import plan, read_table

from runner.errors import Failed, Refused
from runner.stages.auto_settings.serving.plan import Checkpoint

LLAMA_70B = ("job=plan_serving", "model=llama3_70b", "serving.weights=fp8")
SIZES = "layers,hidden,ffn,heads,kv_heads,vocab"
LLAMA_8B = "32,4096,14336,32,8,128256"
LOADS = f"{SIZES},tp,load,input_tokens,output_tokens,concurrency"


def flags_of(best):
    words = shlex.split(best.command)
    return dict(zip(words, [*words[1:], None], strict=True))


def scored(folder, text, *words):
    (folder / "runs.csv").write_text(text)
    plan(folder, "job=score_serving", "device=h100_80gb", f"serving.runs={folder / 'runs.csv'}", *words)
    return read_table(folder / "predictions.csv")


def test_a_plan_shows_its_command_memory_and_curves(shell):
    run = shell.run(*LLAMA_70B, "serving.devices=2", "serving.tpot_ms=50", "serving.price_per_device_hour=3")
    best = run.result["best"]
    assert (best["devices"], best["tp"], best["pp"], best["ep"], best["replicas"]) == (2, 2, 1, 1, 1)
    assert best["tpot_low_ms"] < 49 < best["tpot_ms"] <= 50 < best["tpot_high_ms"]
    assert best["ttft_low_ms"] < best["ttft_ms"] < best["ttft_high_ms"]
    # Little's law: each user always has one request open.
    request_s = (best["ttft_ms"] + 300 * best["tpot_ms"]) / 1000
    assert best["output_tok_s"] == pytest.approx(best["users"] * 300 / request_s)
    assert best["cost_per_million_tokens"] == pytest.approx(6 / (best["output_tok_s"] * 3600 / 1e6))
    assert sum(best["memory_gib"].values()) == pytest.approx(79.2)
    # 80 layers with 4 heads of 128 on each GPU, for keys and values, in 16 bits.
    assert best["kv_tokens"] == int(best["memory_gib"]["kv_cache"] * 2**30 / (80 * 4 * 128 * 2 * 2))
    assert best["command"] in run.out and f"{best['users']} users at once on 2 GPUs" in run.out
    assert "Speed for one user against the total" in (run.directory / "report.html").read_text()
    assert {row["meets_limits"] for row in run.table("layouts.csv")} == {"true", "false"}


@pytest.mark.parametrize("users", [1, 85, 700, 12345])
def test_the_fewest_gpus_serve_the_users_and_one_less_does_not(tmp_path, users):
    limits = (*LLAMA_70B, "serving.tpot_ms=40", "serving.ttft_ms=900")
    best = plan(tmp_path, *limits, f"serving.users={users}").best
    assert best.users == users and best.devices == best.tp * best.pp * best.replicas
    assert best.tpot_ms <= 40 and best.ttft_ms <= 900 and best.kv_tokens >= users * 1300
    assert plan(tmp_path, *limits, f"serving.devices={best.devices}").best.users >= users
    if best.devices > 1:
        with pytest.raises(Failed):
            plan(tmp_path, *limits, f"serving.users={users}", f"serving.devices={best.devices - 1}")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["model=llama3_70b", "serving.devices=1"], {"serving.weights", "serving.devices"}),
        (["model=llama3_70b", "serving.tpot_ms=2"], {"serving.tpot_ms"}),
        (["model=llama3_70b", "serving.devices=1", "serving.tpot_ms=2"], {"serving.tpot_ms"}),
        (["model=llama3_8b", "serving.users=5000", "serving.devices=2"], {"serving.devices"}),
        (["model=deepseek_v3", "device=rtx_4090", "serving.ttft_ms=5", "serving.engine=sglang"], {"serving.ttft_ms"}),
    ],
)
def test_each_remedy_gives_a_plan(tmp_path, words, expected):
    with pytest.raises(Failed) as failure:
        plan(tmp_path, "job=plan_serving", *words)
    remedies = failure.value.result.remedies
    assert {remedy.partition("=")[0] for remedy in remedies} == expected
    for remedy in remedies:
        changed = [word.partition("=")[0] for word in remedy.split()]
        kept = [word for word in words if word.partition("=")[0] not in changed]
        assert plan(tmp_path, "job=plan_serving", *kept, *remedy.split()).best


def test_each_engine_gets_its_own_flags(tmp_path):
    words = (*LLAMA_70B, "serving.devices=8", "serving.kv_cache=fp8", "serving.tpot_ms=50")
    best = plan(tmp_path, *words).best
    flags = flags_of(best)
    assert best.command.startswith("vllm serve meta-llama/Meta-Llama-3-70B ")
    assert int(flags["--tensor-parallel-size"]) * int(flags.get("--data-parallel-size", 1)) == 8
    assert int(flags["--max-num-seqs"]) * best.replicas == best.users
    assert (flags["--quantization"], flags["--kv-cache-dtype"]) == ("fp8_per_tensor", "fp8_e4m3")
    assert (flags["--gpu-memory-utilization"], flags["--max-model-len"]) == ("0.92", "8192")
    flags = flags_of(plan(tmp_path, *words, "serving.engine=sglang", "serving.memory_fraction=0.8").best)
    assert int(flags["--tp-size"]) * int(flags.get("--dp-size", 1)) == 8
    assert (flags["--quantization"], flags["--mem-fraction-static"]) == ("fp8", "0.8")


def test_vllms_replicas_of_a_model_with_experts_are_servers_of_their_own(tmp_path):
    result = plan(tmp_path, "job=plan_serving", "model=mixtral_8x7b", "serving.devices=6", "serving.tpot_ms=30")
    assert result.best.replicas == 3 and "--data-parallel-size" not in result.best.command
    assert any("Start it 3 times" in note for note in result.notes)


def test_a_replica_that_is_larger_than_a_node_fills_whole_nodes(tmp_path):
    best = plan(tmp_path, "job=plan_serving", "model=deepseek_v3", "serving.weights=fp8", "serving.users=8").best
    assert best.tp <= 8 and best.devices == 16 and flags_of(best)["--nnodes"] == "2"


def test_a_quantised_checkpoints_blocks_are_not_split(tmp_path):
    config = {
        **{"model_type": "qwen3_moe", "num_hidden_layers": 94, "hidden_size": 4096, "intermediate_size": 12288},
        **{"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936},
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536},
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    }
    folder = tmp_path / "my model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    best = plan(tmp_path, "job=plan_serving", f"model='{folder}'").best
    layouts = {(row["tp"], row["ep"]) for row in read_table(tmp_path / "layouts.csv")}
    assert {("4", "1"), ("8", "8")} <= layouts and ("8", "1") not in layouts
    assert flags_of(best)["serve"] == str(folder) and "--quantization" not in best.command
    other = plan(tmp_path, "job=plan_serving", f"model='{folder}'", "serving.weights=int4")
    assert flags_of(other.best)["serve"] == "MODEL" and any("this model in int4" in note for note in other.notes)


def test_only_vllm_frees_the_tokens_outside_a_window(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mistral", "max_position_embeddings": 131072}')
    words = ("job=plan_serving", f"model={tmp_path}", "serving.input_tokens=30000")
    sglang = plan(tmp_path, *words, "serving.devices=1", "serving.engine=sglang").best
    assert sglang.users * 30300 <= sglang.kv_tokens
    vllm = plan(tmp_path, *words, "serving.devices=1").best
    # Each holds a window of 4,096, and two chunks are in flight.
    assert 2 * sglang.users < vllm.users <= (vllm.kv_tokens - 2 * 8192) // 4096
    assert int(flags_of(vllm)["--max-model-len"]) == 131072


def test_recurrent_layers_are_planned_only_for_vllm(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_next"}')
    best = plan(tmp_path, "job=plan_serving", f"model={tmp_path}", "serving.devices=4").best
    # The states take more of the cache than the tokens do.
    assert best.users * 1300 < best.kv_tokens / 2
    with pytest.raises(Refused, match="recurrent layers"):
        plan(tmp_path, "job=plan_serving", f"model={tmp_path}", "serving.engine=sglang")


def test_a_text_models_own_quantisation_counts():
    config = {"model_type": "qwen2_5_vl", "text_config": {"quantization_config": {"quant_method": "awq", "bits": 4}}}
    assert Checkpoint(config).weights == "int4"


@pytest.mark.parametrize(
    ("column", "cell", "note"),
    [("sliding_layers", 16, "needs a sliding_window"), ("ep", 8, "ep the experts"), ("tpot_ms", 9, "a time needs")],
)
def test_a_row_that_describes_no_server_is_not_predicted(tmp_path, column, cell, note):
    good, bad = scored(tmp_path, f"{SIZES},{column}\n{LLAMA_8B},\n{LLAMA_8B},{cell}\n")
    assert good["pred_kv_tokens"] and not bad["pred_kv_tokens"] and note in bad["pred_note"]


def compressed(bits, kind, **more):
    groups = {"group_0": {"weights": {"num_bits": bits, "type": kind, **more}}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


@pytest.mark.parametrize(
    ("quantization", "weights", "block"),
    [
        (None, "bf16", 1),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "int4", 128),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, "int8", 1),
        ({"quant_method": "mxfp4"}, "mxfp4", 1),
        ({"quant_method": "fbgemm_fp8"}, "fp8", 1),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}, "nvfp4", 1),
        ({"quant_method": "bitsandbytes", "load_in_4bit": False, "load_in_8bit": True}, "", 1),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}, "mxfp4", 1),
        ({**compressed(8, "float"), "format": "float-quantized"}, "fp8", 1),
        ({**compressed(8, "float"), "format": "naive-quantized"}, "fp8", 1),
        ({**compressed(8, "int"), "kv_cache_scheme": {"num_bits": 8, "type": "float"}}, "int8", 1),
        (compressed(4, "int", group_size=32), "int4", 32),
        ({"quant_method": "aqlm"}, "", 1),
    ],
)
def test_a_checkpoints_format(quantization, weights, block):
    checkpoint = Checkpoint({"model_type": "llama", "quantization_config": quantization})
    assert (checkpoint.weights, checkpoint.block) == (weights, block)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["serving.input_tokens=9000"], "has 8,192 positions"),
        (["serving.engine=trtllm"], "a plan is for vllm or sglang"),
        (["serving.memory_fraction=92"], "memory_fraction is a share"),
        (["serving.users=1000000000000"], "users must be at most"),
        (["model.config.quantization_config={quant_method: aqlm}"], "give serving.weights"),
        (["serving.output_tokens=1"], "must be at least 2"),
        (["device=cuda"], "has no hardware specifications"),
    ],
)
def test_what_cannot_be_planned_is_refused(tmp_path, words, message):
    with pytest.raises(Refused, match=message):
        plan(tmp_path, "job=plan_serving", *words)


def test_the_cache_follows_heads_windows_and_latent_attention(tmp_path):
    rows = scored(
        tmp_path,
        f"{SIZES},tp,kv_precision,kv_lora_rank,rope_head_dim,max_model_len,sliding_window,sliding_layers\n"
        f"{LLAMA_8B},8,,,,,,\n{LLAMA_8B},16,,,,,,\n{LLAMA_8B},8,fp8,,,,,\n{LLAMA_8B},8,,192,64,,,\n"
        f"{LLAMA_8B},1,,,,1000000,,\n{LLAMA_8B},1,,,,1000000,128,24\n",
    )
    split, copied, narrow, latent = (float(row["pred_kv_tokens"]) for row in rows[:4])
    # Past one head for each GPU, only the weights shrink. A latent vector of 256 is as wide as one head's two.
    assert copied == pytest.approx(split, rel=0.02) and latent == pytest.approx(split, rel=0.02)
    assert narrow == pytest.approx(2 * split)
    assert [row["pred_fits"] for row in rows[4:]] == ["false", "true"]
    assert {row["pred_tpot_ms"] + row["pred_ttft_ms"] + row["pred_output_tok_s"] for row in rows} == {""}


def test_no_prediction_beats_the_hardware_and_load_only_slows_a_user(tmp_path):
    lines = [f"{LLAMA_8B},1,closed,1000,300,{2**power}" for power in range(14)]
    rows = scored(tmp_path, "\n".join([LOADS, *lines, f"{LLAMA_8B},3,closed,1,1,1", f"{LLAMA_8B},1,closed,1,1,"]))
    assert "tp must divide" in rows[-2]["pred_note"] and "needs concurrency" in rows[-1]["pred_note"]
    each_ms, first_ms, total = (
        [float(row[f"pred_{name}"]) for row in rows[:-2]] for name in ("tpot_ms", "ttft_ms", "output_tok_s")
    )
    assert each_ms == sorted(each_ms) and first_ms == sorted(first_ms)
    # 7.5 billion weights are read in each step, and multiplied with each token of the prompt and the answer.
    assert each_ms[0] > 15e9 / 3350e9 * 1000 and max(total) * 1300 / 300 * 15e9 < 989e12


def test_a_calibration_on_a_slower_server_moves_the_plan(tmp_path):
    lines = [
        f"{LLAMA_8B},{tp},closed,{prompt},300,{users}"
        for tp in (1, 2)
        for prompt in (200, 2000)
        for users in (1, 8, 64)
    ]
    rows = scored(tmp_path, "\n".join([LOADS, *lines]))
    slower = [f"{line},{1.5 * float(row['pred_tpot_ms'])}" for line, row in zip(lines, rows, strict=True)]
    (tmp_path / "runs.csv").write_text("\n".join([f"{LOADS},tpot_ms", *slower]))
    fitted = plan(tmp_path, "job=calibrate_serving", "device=h100_80gb", f"serving.runs={tmp_path / 'runs.csv'}")
    words = ("job=plan_serving", "serving.users=16", "serving.devices=1")
    before = plan(tmp_path, *words).best
    after = plan(tmp_path, *words, f"memory.calibration={fitted.calibration}").best
    assert after.tpot_ms / before.tpot_ms == pytest.approx(1.5, rel=0.1)
    with pytest.raises(Refused, match="is for serving on h100_80gb, not megatron"):
        plan(tmp_path, "job=auto_settings", f"memory.calibration={fitted.calibration}")


def test_a_sweep_and_a_recipe_read_a_deployment(shell):
    shell.write(
        "two.yaml",
        """
        steps:
          most: {job: plan_serving, serving: {devices: 2, tpot_ms: 20}}
          fewest: {job: plan_serving, serving: {users: "${results.most.best.users}", tpot_ms: 20}}
        """,
    )
    run = shell.run("recipe=two.yaml")
    assert json.loads((run.directory / "fewest/result.json").read_text())["best"]["devices"] == 2
    run = shell.run("-m", "job=plan_serving", "serving.tpot_ms=10,20")
    tight, loose = (int(row["best.users"]) for row in run.table("summary.csv"))
    assert tight < loose
