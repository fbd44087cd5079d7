"""For `generation.py`, under `exec`: the share of a GPT-2 decode step that is spent outside the engine."""

import statistics
import time

import onnxruntime
import torch
import transformers

engine_s, call_s = [], []


def timing(function, times):
    def timed(*args, **kwargs):
        started = time.perf_counter()
        result = function(*args, **kwargs)
        times.append(time.perf_counter() - started)
        return result

    return timed


onnxruntime.InferenceSession.run_with_iobinding = timing(onnxruntime.InferenceSession.run_with_iobinding, engine_s)
model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
model.register_forward_pre_hook(lambda *_: call_s.append(-time.perf_counter()))
model.register_forward_hook(lambda *_: call_s.append(call_s.pop() + time.perf_counter()))
model.generate(torch.arange(20)[None], min_new_tokens=220, max_new_tokens=220, do_sample=False)
own_s = statistics.median(call - engine for call, engine in zip(call_s[-200:], engine_s[-200:], strict=True))
print(f"  our own work takes {1e6 * own_s:.0f} µs, {100 * own_s / statistics.median(call_s[-200:]):.1f}% of a step")
