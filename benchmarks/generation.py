"""The steady time of generating programs under `exec`, against eager, each engine set up by hand, and CTranslate2.

python benchmarks/generation.py CACHE [PROGRAM ...]

It needs ctranslate2, and downloads six models. All ways stay loaded and take turns.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import direct_engines
from unchanged_programs import take_turns, under_exec, warm

PROGRAM = Path(__file__).with_name("generating_program.py")
PEERS = {
    "gpt2": (*direct_engines.ENGINES, "ctranslate2"),
    "smollm2": direct_engines.ENGINES,
    "smollm2_int8": (direct_engines.INT8,),
    "chat": ("prompt_lookup",),
    "chat_bfloat16": (),
    "long_context": (),
    **dict.fromkeys(("llama", "gemma3", "lfm2", "qwen3_moe"), ()),
    "flan_t5": direct_engines.ENGINES,
    "whisper": (*direct_engines.ENGINES, "ctranslate2"),
    "dinov2": direct_engines.ENGINES,
}
ROUNDS = 5


def measure(name, cache, scratch):
    started, is_int8 = time.perf_counter(), name.endswith("_int8")
    result = warm(name, cache / name, scratch, PROGRAM, ["warm.precision=int8"] if is_int8 else [])
    warm_s, plain = time.perf_counter() - started, [sys.executable, PROGRAM, name]
    report, by_hand = Path(scratch, "report.json"), cache / f"{name.removesuffix('_int8')}-by-hand"
    by_hand.mkdir(exist_ok=True)
    commands = {"eager": plain, "exec": under_exec(result, report, plain)}
    if name in ("gpt2", "chat"):
        other = warm(name, cache / f"{name}-no-guesses", scratch, PROGRAM, ["warm.speculate=false"])
        commands["exec without speculation"] = under_exec(other, Path(scratch, "other.json"), plain)
    commands.update({peer: [*plain, peer, by_hand] for peer in PEERS[name]})
    rounds = take_turns(commands, ROUNDS, scratch)
    for part in rounds[0]["eager"]["seconds"]:
        ratios = {
            way: statistics.median(turn["eager"]["seconds"][part] / turn[way]["seconds"][part] for turn in rounds)
            for way in list(commands)[1:]
        }
        same = sum(turn["eager"]["results"].get(part) == turn["exec"]["results"].get(part) for turn in rounds)
        print(f"{name}, {part}:", "; ".join(f"{way} {ratio:.2f}x" for way, ratio in ratios.items()), end="; ")
        print(f"the same tokens in {same} of {ROUNDS} rounds")
        if same < ROUNDS and not name.endswith(("int8", "bfloat16")):
            sys.exit(f"{name} gives other results under exec")
    calls = json.loads(report.read_text())
    for module, network in result["networks"].items():
        print(f"  {module}: {network['engine']} {network['precision']} {network['engines']} {network['agreement']}")
    counts = f"{calls['package_calls']} calls served, {calls['speculated_calls']} of them speculated"
    print(f"  {counts}, {calls['eager_calls']} eager; the summary says {result['speedup']}x")
    if name == "gpt2":
        subprocess.run(under_exec(other, report, [sys.executable, PROGRAM.with_name("own_work.py")]), check=True)
    # One at a time: pages of the weights' file that another process has mapped would stay in a process's count.
    eager, served = (take_turns({way: commands[way]}, 2, scratch)[-1][way] for way in ("eager", "exec"))
    extra = (served["peak_mib"] - eager["peak_mib"]) / eager["weights_mib"]
    print(f"  warming took {warm_s:.0f} s; peak memory is the plain program's plus {extra:.2f} times the weights")


if __name__ == "__main__":
    for program in sys.argv[2:] or PEERS:
        with tempfile.TemporaryDirectory() as folder:
            measure(program, Path(sys.argv[1]).absolute(), folder)
