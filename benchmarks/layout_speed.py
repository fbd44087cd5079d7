"""Layouts priced a second against llm-analysis, and two whole commands.

python benchmarks/layout_speed.py PYTHON_WITH_LLM_ANALYSIS
"""

import json
import subprocess
import sys
import tempfile
import time

from jobs import compose
from measuring import RUNNER, best_seconds

from runner.stages.auto_settings.calibration.stored import calibration_for
from runner.stages.auto_settings.search.ranking import Search, candidates
from runner.workload.model.reading import architecture_of

WORDS = ["job=auto_settings", "model=llama3_70b", "auto_settings.devices=1024", "auto_settings.global_batch=2048"]
DEEPSEEK = ["job=auto_settings", "model=deepseek_v3", "auto_settings.devices=2048", "auto_settings.global_batch=16384"]
# It stops early at a layout that does not fit, so it is given room, and only finished ones are counted.
PEER = """
import dataclasses, json, logging, sys, time
from llm_analysis.analysis import DSZeRO, LLMAnalysis
from llm_analysis.config import ParallelismConfig, get_gpu_config_by_name, get_model_config_by_name
logging.disable()
model = get_model_config_by_name("upstage_Llama-2-70b-instruct-v2")
gpu = dataclasses.replace(get_gpu_config_by_name("h100-sxm-80gb"), mem_per_GPU_in_GB=10**6)
layouts = json.load(sys.stdin)
start = time.perf_counter()
for dp, tp, pp, mbs, microbatches in layouts:
    analysis = LLMAnalysis(model, gpu, parallelism_config=ParallelismConfig(tp_size=tp, pp_size=pp, dp_size=dp))
    analysis.training(mbs, microbatches, seq_len=4096, total_num_tokens=10**9, ds_zero=DSZeRO.STAGE_1)
print(len(layouts) / (time.perf_counter() - start))
"""


def main(peer_python):
    job = compose(*WORDS)
    model, coefficients = architecture_of(job.model.config)[0], calibration_for(job).coefficients
    layouts, times = candidates(job, model), []
    for _ in range(5):
        start = time.perf_counter()
        Search(job, model, coefficients).add(layouts)
        times.append(time.perf_counter() - start)
    ours = len(layouts) / min(times)
    plain = [one for one in layouts if one.cp == one.vpp == 1 and model.layers % len(one.split) == 0]
    given = json.dumps([(one.dp, one.tp, len(one.split), one.mbs, one.microbatches) for one in plain] * 5)
    theirs = float(subprocess.check_output([peer_python, "-c", PEER], input=given, text=True).split()[-1])
    print(f"{ours:,.0f} layouts a second (target 50,000), llm-analysis {theirs:,.0f}: {ours / theirs:.0f}x (target 10)")
    with tempfile.TemporaryDirectory() as scratch:
        seconds, for_deepseek = (best_seconds([*RUNNER, *words], 3, scratch) for words in (WORDS, DEEPSEEK))
    print(f"the whole command, {len(layouts):,} layouts and the report: {seconds:.1f} s (target 3)")
    print(f"the whole command for DeepSeek-V3 on 2,048 devices: {for_deepseek:.1f} s (target 10)")


if __name__ == "__main__":
    main(sys.argv[1])
