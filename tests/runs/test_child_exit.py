import subprocess
import textwrap

from runner.process.descendants import python_command


def test_a_file_that_a_module_leaves_open_is_written(tmp_path, monkeypatch):
    module = """
        log = open("built.log", "w")
        def main():
            log.write("built")
    """
    (tmp_path / "mine.py").write_text(textwrap.dedent(module))
    monkeypatch.chdir(tmp_path)
    subprocess.run(python_command("mine"), check=True)
    assert (tmp_path / "built.log").read_text() == "built"
