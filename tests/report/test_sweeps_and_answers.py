"""Sweeps and comparisons show what differs, and a page opens with what was asked and the answer."""

import base64
import html
import re

import pytest

from runner.display.numbers import figure, figures


def pictures(directory):
    page = (directory / "report.html").read_text()
    found = re.findall(r'<img alt="(.*?)" src="data:image/svg\+xml;base64,(.*?)"', page)
    return {html.unescape(title): base64.b64decode(data).decode() for title, data in found}


def test_a_column_has_one_unit_and_a_rate_is_no_time():
    assert figures("best.days", [18.1, 1.38, None]) == ["18.1 days", "1.4 days", "-"]
    assert figures("step_s", [0.271, 3.059, 0]) == ["0.27 s", "3.06 s", "0.00 s"]
    assert figures("reserved_gib", [0.5, 0.125]) == ["512 MiB", "128 MiB"]
    assert figure("best.tokens_per_s", 13341.0) == "13,341" and figure("memory_gb_s", 900) == "900"


def test_a_sweep_shows_the_settings_that_follow_and_a_comparison_keeps_rates(shell):
    words = ["job=auto_settings", "model=tiny_llama", "auto_settings.devices=1,2", "auto_settings.tokens=1e13"]
    said = shell.run("-m", *words).out
    header, _, one, two = said[said.index("#  devices") :].splitlines()[:4]
    assert {"framework", "global_batch"} <= set(header.split()) and "fsdp" in one and "megatron" in two
    assert one.split()[-1] == two.split()[-1] and "pp" not in header.split() and "pp 1" in said
    rate = next(line for line in shell.run("compare", "latest/0", "latest/1").out.splitlines() if ".tokens_per" in line)
    assert re.fullmatch(r"best.tokens_per_s +[\d,]+ +[\d,]+ \([\d.]+×\) *", rate)


def test_a_swept_recipes_tables_fit_and_a_shared_output_gets_no_warning(shell):
    shell.write("data.bin", "abc")
    recipe = """
        gpus: 8
        steps:
          header: {job: embed_cache, embed.raw: true, embed.inputs: [data.bin], embed.output: data.h}
          plan: {job: auto_settings, auto_settings: {devices: "${gpus}", tokens: 1e10, price_per_device_hour: 2.5}}
          longer: {extends: plan, auto_settings.seq_len: 8192}
    """
    said = shell.run("-m", f"recipe={shell.write('lab.yaml', recipe)}", "gpus=8,16", env={"COLUMNS": "60"}).out
    rows = [line for line in said.splitlines() if re.match(r"[#01]  ", line)]
    assert len(rows) >= 9 and max(map(len, rows)) <= 60 and "Step longer" in said and "one output" not in said


@pytest.mark.slow
def test_a_coverage_sweep_says_what_each_step_costs_and_leaves(shell):
    words = ["job=warm_mineru", "device=cpu", "warm.mode=coverage", "shape_grid.step=32,128"]
    done = shell.run("-m", *words)
    fine, coarse = done.result["points"]
    assert fine["conv_problems"] > coarse["conv_problems"] and fine["planned_covered_pct"] == 100
    assert fine["planned_padding_pct"] < coarse["planned_padding_pct"] and fine["exec_covered_pct"] == 0
    assert "planned padding" in done.out
    (picture,) = pictures(done.directory).values()
    assert "planned padding (%)" in picture and "conv problems" in picture and "shapes cached" not in picture


def test_a_page_opens_with_the_request_the_machine_and_the_answer(shell):
    done = shell.run("job=auto_settings", "model=llama3_70b", "device=b200", "auto_settings.devices=64")
    top = html.unescape((done.directory / "report.html").read_text().partition("<h1>")[2].partition("<h2>")[0])
    assert "model=llama3_70b device=b200" in top and done.record["provenance"]["host"] in top
    assert f"With megatron, use dp {done.result['best']['dp']}" in top.partition('class="answer"')[2]


@pytest.mark.slow
def test_a_profiles_page_names_the_script_and_has_no_roofline_without_a_roof(shell):
    code = """
        import torch
        model = torch.nn.Linear(64, 64)
        optimizer = torch.optim.AdamW(model.parameters())
        while True:
            model(torch.ones(8, 64)).sum().backward()
            optimizer.step()
    """
    shell.write("train.py", code)
    done = shell.run("profile", "profiler=quick", "--", "python", "train.py", "--note", "<b>")
    page = (done.directory / "report.html").read_text()
    assert "train.py --note" in page.partition("</title>")[0] and "<b>" not in page
    assert "A step takes" in page.partition('class="answer"')[2].partition("</section>")[0]
    assert page.index("The mean recorded step") < page.index("Over the whole trace") < page.index("Ranks:")
    assert not any("Roofline" in title for title in pictures(done.directory))
