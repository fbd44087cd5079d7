import pytest
from support import job, request

from runner.commands.start import check_work
from runner.config.reading.overrides import parse_override, text_of
from runner.errors import Refused

USER_JOB = """\
# 去噪网络
stage: warm
name: 去噪
model:
  networks:
    main:
      build: {_target_: my_nets.Denoiser, width: 32}
      inputs:
        - shape: [batch, 1, height, width]
shape_grid:
  max_side: 256
  batch: [1, 2]
"""


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("job=warm_minerU2", "did you mean 'warm_mineru'"),
        ("job=warm_mineru device=rcom", "did you mean 'device=rocm'"),
        ("job=warm_mineru shape_grid.stpe=3", "did you mean 'shape_grid.step'"),
        ("job=warm_mineru +shape_grid.stpe=3", "did you mean 'shape_grid.step'"),
        ("job=warm_mineru step=3", "did you mean 'shape_grid.step'"),
        ("job=warm_mineru warm.mode=eagr", "did you mean 'eager'"),
        ("job=warm_mineru shape_grid.step=big", "must be a whole number"),
        ("job=warm_mineru shape_grid.step=0", "at least 1"),
        ("job=warm_mineru shape_grid.max_side=8", "the grid is empty"),
        ("job=warm_mineru shape_grid.batch=[]", "the grid is empty"),
        ("job=warm_mineru shape_grid.min_side=33 shape_grid.max_side=40", "multiple of 32"),
        ("job=warm_mineru shape_grid.max_side=1000000", "the limit is 1,000,000"),
        ("job=warm_mineru shape_grid.step=32,64", "add -m"),
        ("job=warm_mineru profiler.wiat=3", "did you mean 'profiler.wait'"),
        ("job=warm_mineru timeout_s=0", "above 0"),
        ("job=warm_mineru seed=${nowhere}", "nowhere"),
        ("job=warm_mineru hydra.run.dri=x", "did you mean 'hydra.run.dir'"),
        ("job=warm_mineru model.networks.detector.weights=absent.pt", "does not exist"),
        ("job=absent.yaml", "no job file"),
        ("-m job=warm_mineru shape_grid.step=32,0", "point 1"),
    ],
)
def test_mistakes_are_refused_in_one_line(words, message):
    with pytest.raises(Refused) as refusal:
        check_work(request(*words.split()).work)
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_an_override_that_the_stage_never_reads_gets_a_warning():
    assert request("job=warm_mineru", "profiler.wait=1").warnings == [
        "profiler.wait has no effect: the warm stage does not read it"
    ]
    assert request("job=warm_mineru", "shape_grid.step=64").warnings == []


@pytest.mark.parametrize(
    ("word", "text"),
    [("a=~/数据 集/x=1", "~/数据 集/x=1"), ("a=[1e-4,010]", "[1e-4,010]"), ("+a=no", "no"), ("a='x,y'", "x,y")],
)
def test_values_are_kept_as_they_were_typed(word, text):
    assert text_of(parse_override(word).value) == text


def test_variables_are_text_and_need_no_plus():
    assert job("job=warm_mineru", "device.env.A=true", "device.env.B=010").device.env == {"A": "true", "B": "010"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a folder/任务.yml", USER_JOB.encode()),
        ("bom.yaml", b"\xef\xbb\xbf" + USER_JOB.replace("\n", "\r\n").encode()),
        ("wide.yaml", USER_JOB.encode("utf-16")),
    ],
)
def test_files_as_people_save_them(shell, name, content):
    assert job(f"job={shell.write(name, content)}") == job(f"job={shell.write('clean.yaml', USER_JOB)}")


ALIAS_BOMB = "a0: &a0 [1, 1, 1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"stage: warm\nseed: 1\nseed: 2\n", "line 3: duplicate key 'seed'"),
        (b"stage: warm\nwarm:\n\tmode: aot\n", "line 3: a tab"),
        (b"stage: warm\n" + "# 去噪\n".encode("gbk"), "line 2: not UTF-8"),
        (b"stage: [warm\n", "broken YAML"),
        (b"", "is empty"),
        (b"stage: !!python/name:os.system\n", "not supported"),
        (b"format: 3\nstage: warm\n", "format 3"),
        (b"a: " + b"[" * 40 + b"]" * 40, "nested deeper"),
        (ALIAS_BOMB.encode(), "once aliases are expanded"),
        (b"#" * 2**21, "larger than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_files_are_refused_with_the_line(shell, content, message):
    with pytest.raises(Refused, match=message):
        job(f"job={shell.write('job.yaml', content)}")


@pytest.mark.parametrize("header", ["job: warm_mineru", "defaults: [warm_mineru]"])
def test_a_file_builds_on_a_shipped_job_and_the_shell_wins(shell, header):
    path = shell.write("mine.yaml", f"{header}\nshape_grid: {{step: 64, max_side: 128}}\n")
    composed = job(f"job={path}", "shape_grid.max_side=256")
    assert (composed.shape_grid.step, composed.shape_grid.max_side) == (64, 256)
    assert list(composed.model.networks) == ["detector", "recognizer"]


def test_a_group_named_on_the_shell_replaces_the_files_block(shell):
    path = shell.write("mine.yaml", USER_JOB + "device: {backend: rocm, index: 3}\n")
    composed = job(f"job={path}", "device=cpu", "model=mock_ocr")
    assert (composed.device.backend, composed.device.index) == ("cpu", 0)
    assert composed.model.networks["main"].build == {"_target_": "runner.workload.mock_ocr.MockOcr"}


def test_a_config_dir_adds_options(shell):
    shell.write("conf/device/mine.yaml", "backend: rocm\nindex: 2\n")
    assert job("--config-dir", shell.folder / "conf", "job=warm_mineru", "device=mine").device.index == 2
