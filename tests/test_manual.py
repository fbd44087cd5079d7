"""The README's and the task pages' commands run, their links lead somewhere, and their messages are the product's."""

import ast
import itertools
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from manual import NAMED_YAML, PAGES, TASK_PAGES, commands_in
from support import ROCM, ROOT

# What makes each job small. Forcing the engine keeps a test from having to win a timing race.
SMALL = {
    "warm": ["warm.engines=[onnxruntime]", "warm.min_speedup=0"],
    "job=warm_mineru": [*ROCM, "model=mock_ocr", "shape_grid=square", "shape_grid.max_side=64"],
    "profile": ["profiler=quick"],
    "tune": ["profile.budget_s=60"],
    "job=profile_model": ["profiler=quick", "profile.seq_len=16"],
    "recipe=fit_and_profile": ["steps.plan.auto_settings.seq_len=16"],
    "recipe=before_and_after.yaml": ["profiler=quick", "profile.seq_len=16"],
}


def save_tiny_gpt2(folder):
    """transformers takes a folder before the hub's model of the same name."""
    import tokenizers
    import torch
    import transformers as hf

    torch.manual_seed(0)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(64)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder)
    config = hf.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    hf.GPT2LMHeadModel(config).save_pretrained(folder)


def commands_to_run(page):
    """The README repeats the first commands of some task pages, and those run with their page."""
    commands = commands_in(page)
    assert len(commands) >= 3
    if page in TASK_PAGES:
        return commands
    openings = [itertools.takewhile(commands.__contains__, commands_in(other)) for other in TASK_PAGES]
    repeated = list(itertools.chain(*openings))
    return [words for words in commands if words not in repeated]


@pytest.mark.slow
@pytest.mark.parametrize("page", [PAGES[0], *TASK_PAGES], ids=lambda page: page.name)
def test_a_pages_commands_run_in_order(shell, page):
    shutil.copytree(ROOT / "examples", shell.folder / "examples")
    save_tiny_gpt2(shell.folder / "openai-community/gpt2")
    shell.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{shell.env['PATH']}"
    for name, block in NAMED_YAML.findall(page.read_text()):
        shell.write(name, block)
    for words in commands_to_run(page):
        words = [word.replace("/opt/cache", "opt/cache") for word in words]
        end = words.index("--") if "--" in words else len(words)
        small = [setting for word in words[:end] for setting in SMALL.get(word, [])]
        is_served = words[:1] == ["exec"] and "examples/generate.py" in words
        report = ["--report", "calls.json"] if is_served else []
        shell.run(*words[:end], *small, *report, *words[end:])
        if is_served:
            assert json.loads((shell.folder / "calls.json").read_text())["package_calls"] > 100
        if "hits.json" in words:
            inductor = json.loads((shell.folder / "hits.json").read_text())["caches"]["inductor"]
            assert inductor["hits"] and not inductor["misses"]


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_each_task_page_ends_with_messages_that_the_source_has():
    nodes = (node for file in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    for page in TASK_PAGES:
        title, _, table = page.read_text().rpartition("\n## ")[2].partition("\n")
        messages = re.findall(r"(?m)^\| `(.*?)` \|", table)
        assert title == "Common messages" and messages
        assert [part for message in messages for part in message.split("…") if part.strip() not in texts] == []
