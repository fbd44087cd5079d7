"""An ordinary program that generates text. It knows nothing of accel-runner."""

import time

from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "openai-community/gpt2"
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)

for prompt in ("Once upon a time", "The best way to learn a language is", "In the morning, the old fisherman"):
    inputs = tokenizer(prompt, return_tensors="pt")
    started = time.perf_counter()
    tokens = model.generate(**inputs, min_new_tokens=40, max_new_tokens=40, pad_token_id=tokenizer.eos_token_id)
    print(f"{time.perf_counter() - started:.2f} s  {tokenizer.decode(tokens[0, :16])!r}")
