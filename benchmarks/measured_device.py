"""`measure_device`, then its prediction against `profile_model` on a deeper model at other batch sizes.

python benchmarks/measured_device.py [DEVICE]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import RUNNER

# By whether the device is the CPU. The second model is wider than those that are measured.
MODELS = {
    True: [["num_hidden_layers=8"], ["num_hidden_layers=6", "hidden_size=512", "intermediate_size=1376"]],
    False: [["num_hidden_layers=12", "hidden_size=2048", "intermediate_size=5632", "num_attention_heads=16"]],
}


def result_of(folder, *words):
    subprocess.run([*RUNNER, *words, f"hydra.run.dir={folder}"], check=True, capture_output=True)
    return json.loads((folder / "result.json").read_text())


def main(device="cpu"):
    on_cpu = device == "cpu"
    mbs, seq_len, precision = (3, 256, "no") if on_cpu else (12, 1024, "bf16")
    with tempfile.TemporaryDirectory() as scratch:
        measured = result_of(Path(scratch, "measure"), "job=measure_device", f"device={device}")
        print(*measured["notes"][1:], f"Left out: {measured['errors']['columns']['step_s']['median_pct']:.1f}%")
        for number, sizes in enumerate(MODELS[on_cpu]):
            model = ["model=tiny_llama", *(f"model.config.{size}" for size in sizes)]
            batch = f"auto_settings={{devices: 1, seq_len: {seq_len}, global_batch: {mbs}, pin: {{mbs: {mbs}}}}}"
            planning = [
                "memory=torch",
                f"memory.mixed_precision={precision}",
                f"memory.calibration={measured['calibration']}",
            ]
            best = result_of(
                Path(scratch, f"plan{number}"), "job=auto_settings", "device=auto", *planning, *model, batch
            )["best"]
            training = [f"profile.mbs={mbs}", f"profile.seq_len={seq_len}", f"profile.mixed_precision={precision}"]
            # The default three steps are too few on a shared machine.
            training.append("profiler.active=20")
            profiled = result_of(
                Path(scratch, f"profile{number}"), "job=profile_model", f"device={device}", *model, *training
            )
            step_s = profiled["ranks"][0]["step_us"] / 1e6
            plain_s = profiled["step_us"] / 1e6
            print(
                f"{' '.join(sizes)}: predicted {best['step_s']:.4g} s, profiled {step_s:.4g} s: "
                f"{100 * (best['step_s'] / step_s - 1):+.1f}% (target 15); "
                f"without the profiler {plain_s:.4g} s: {100 * (best['step_s'] / plain_s - 1):+.1f}%; "
                f"memory {best['allocated_gib']:.3g} against {profiled['peak_memory_gib']:.3g} GiB"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
