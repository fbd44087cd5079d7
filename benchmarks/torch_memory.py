"""`memory=torch` against the allocator's peak in real training on the CPU, for every recompute count.

python benchmarks/torch_memory.py
"""

import json
import subprocess
import tempfile
from pathlib import Path

from jobs import compose
from measuring import RUNNER

from runner.stages.auto_settings.search.choose_for_torch import Peaks

LAYERS, MBS, SEQ_LEN = 6, 4, 384
# A small vocabulary, since the logits of a large one would hide errors in the layers.
MODELS = {
    "llama": {"hidden_size": 128, "intermediate_size": 344, "num_attention_heads": 4, "num_key_value_heads": 2},
    "gpt2": {"n_embd": 128, "n_head": 4, "n_positions": SEQ_LEN},
}


def main():
    for family, sizes in MODELS.items():
        config = {"model_type": family, "num_hidden_layers": LAYERS, "vocab_size": 256, **sizes}
        words = ["job=profile_model", "model=null", f"model.config={json.dumps(config)}", "device=cpu"]
        words += [f"profile.mbs={MBS}", f"profile.seq_len={SEQ_LEN}", "profiler={wait: 0, warmup: 0, active: 1}"]
        peaks, errors = Peaks(compose(*words).model.config, MBS, SEQ_LEN, autocast=False), []
        for count in range(LAYERS + 1):
            with tempfile.TemporaryDirectory() as scratch:
                subprocess.run(
                    [*RUNNER, *words, f"profile.recompute_layers={count}"], cwd=scratch, check=True, capture_output=True
                )
                measured = (
                    json.loads(Path(scratch, "outputs/latest/result.json").read_text())["peak_memory_gib"] * 2**30
                )
            predicted = peaks.highest(count, LAYERS - count, microbatches=1)[0]
            errors.append(100 * (predicted / measured - 1))
            print(f"{family}, {count} recomputed: {measured / 2**20:.1f} MiB measured, predicted {errors[-1]:+.2f}%")
        print(f"{family}: worst {max(map(abs, errors)):.2f}% (target 5)")


if __name__ == "__main__":
    main()
