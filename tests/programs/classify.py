"""A transformers pipeline on texts of many lengths: as it is, or on a package."""

import sys

from transformers import pipeline

import runner

way = sys.argv[1]
pipe = pipeline("fill-mask", model="distilbert/distilbert-base-uncased", top_k=1)
texts = [f"{'very ' * words}good [MASK]." for words in (30, 0, 3, 3, 11, 64, 7, 200, 3)]
if way == "package":
    pipe.model = runner.load("cache", pipe.model)
print([pipe(text)[0]["token_str"] for text in texts])
if way == "package":
    assert (pipe.model.package_calls, pipe.model.eager_calls) == (len(texts), 0)
