import json

import pytest
from support import plan

from runner.errors import Refused
from runner.workload.known_devices import recognise, shipped_devices

TINY = ["job=auto_settings", "model=tiny_llama", "auto_settings={devices: 1, global_batch: 4, seq_len: 256}"]


@pytest.mark.parametrize(
    ("reported", "option"),
    [
        ("NVIDIA GeForce RTX 4090", "rtx_4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB", "a100_40gb"),
        ("NVIDIA H100 80GB HBM3", "h100_80gb"),
        ("NVIDIA H100 PCIe", None),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA B200", "b200"),
        ("AMD Radeon RX 7900 XTX", "rx_7900_xtx"),
        ("AMD Instinct MI325X", "mi325x"),
        ("Ascend910B3", "ascend_910b"),
        ("Ascend910B4", None),
        ("NVIDIA A100 80GB PCIe", None),
        ("NVIDIA A100-PCIE-40GB", None),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA L40S-24Q", None),
    ],
)
def test_a_device_is_recognised_by_its_drivers_name(reported, option):
    assert getattr(recognise(reported), "name", None) == option


def test_a_partition_with_the_whole_cards_name_is_not_taken_for_it():
    assert recognise("AMD Instinct MI300X", 191.9).name == "mi300x" and recognise("AMD Instinct MI300X", 24) is None


@pytest.mark.parametrize(
    ("word", "hint"),
    [
        ("model=llama2_7b", "model=ORG/NAME"),
        ("device=rtx_4080", "measure_device"),
        ("device=rxt_4090", "rtx_4090'?"),
    ],
)
def test_an_unknown_model_or_card_is_not_answered_with_one_of_another_size(tmp_path, word, hint):
    with pytest.raises(Refused) as refusal:
        plan(tmp_path, *TINY, word)
    assert hint in str(refusal.value) and ("did you mean" in str(refusal.value)) == hint.endswith("?")


def test_consumer_cards_talk_over_pcie():
    for name in ("rtx_3090", "rtx_4090", "rtx_5090", "rx_7900_xtx", "l40s"):
        assert shipped_devices()[name].node_link_gb_s <= 64


def test_the_yaml_that_a_refusal_shows_describes_a_device(shell):
    with pytest.raises(Refused, match="the local device") as refusal:
        plan(shell.folder, *TINY, "device=auto")
    example = str(refusal.value).partition("job file:\n")[2]
    mine = shell.write("mine.yaml", f"defaults:\n  - /job/auto_settings\n  - override /device: cuda\n{example}")
    result = plan(shell.folder, f"job={mine}", *TINY[1:])
    assert result.cap_gib == 22.5 and "fsdp on my_gpu" in result.notes[0]


@pytest.mark.slow
def test_two_gloo_ranks_measure_their_link(shell):
    small = ["model=tiny_llama", "model.config={hidden_size: 64, intermediate_size: 128, vocab_size: 256}"]
    done = shell.run("job=measure_device", "device=cpu", "auto_settings.devices=2", *small)
    stored = json.loads((done.directory / "calibration.json").read_text())
    assert "its ranks exchange" in done.out and "device.node_link_gb_s" not in done.out
    assert stored["specifications"]["node_link_gb_s"] > 0 and done.result["errors"]["runs"] == 6
    words = [*TINY, "device=auto", "memory=fsdp", "auto_settings.devices=2"]
    planned = plan(shell.folder, *words, f"memory.calibration={done.result['calibration']}")
    assert planned.calibrated and planned.time["dp_s"] > 0
    assert shell.processes() == []
