import pytest
from support import request

from runner.commands.start import check_work
from runner.errors import Refused

RECIPE = """\
steps:
  first: {job: warm_mineru, shape_grid.step: 64, warm: {cache_dir: "${recipe_dir}/cache"}}
  second:
    job: warm_mineru
    shape_grid: {step: 128}
"""


def test_the_shell_overrides_all_steps_or_one(shell):
    path = shell.write("my recipes/two.yaml", RECIPE)
    first, second = request(f"recipe={path}", "device=rocm", "steps.second.shape_grid.step=256").work.steps
    assert [step.job.device.backend for step in (first, second)] == ["rocm", "rocm"]
    assert [step.job.shape_grid.step for step in (first, second)] == [64, 256]
    assert first.job.warm.cache_dir == f"{path.parent}/cache"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("steps.secnd.seed=1", "did you mean 'second'"),
        ("steps.second.warm.mdoe=aot", "step 'second'.*did you mean 'warm.mode'"),
        ("steps.second.warm.cache_dir=${results.first.cache_dri}", "did you mean 'cache_dir'"),
        ("steps.first.warm.cache_dir=${results.second.cache_dir}", "names no earlier step"),
        ("steps.second.shape_grid.max_side=1", "step 'second'.*empty"),
    ],
)
def test_every_step_is_checked_before_the_first_starts(shell, override, message):
    with pytest.raises(Refused, match=message):
        check_work(request(f"recipe={shell.write('two.yaml', RECIPE)}", override).work)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("steps: {../up: {job: warm_mineru}}", "cannot be named"),
        ("job: warm_mineru", "is a job"),
        ("steps:\n" + "".join(f"  s{n}: {{job: warm_mineru}}\n" for n in range(101)), "the limit is 100"),
    ],
    ids=["name", "job", "limit"],
)
def test_bad_recipes(shell, content, message):
    with pytest.raises(Refused, match=message):
        request(f"recipe={shell.write('bad.yaml', content)}")


def test_a_step_may_read_what_an_earlier_one_will_write(shell):
    shards = shell.folder / "shards"
    text = f"steps:\n  warm: {{job: warm_mineru, warm.cache_dir: {shards}/0}}\n  pack: {{job: bundle_cache}}\n"
    words = [f"recipe={shell.write('two.yaml', text)}"]
    assert check_work(request(*words, f"steps.pack.embed.inputs={shards}/*").work)
    with pytest.raises(Refused, match="does not exist"):
        check_work(request(*words, f"steps.pack.embed.inputs={shards}/1").work)
