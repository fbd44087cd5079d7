"""Real MinerU parses a PDF with and without `exec --find-db`, on the CPU and with random weights.

python benchmarks/exec_mineru.py MINERU_ENVIRONMENT

The environment is a venv of its own with `mineru[torch]==4.0.12`.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from measuring import RUNNER

HELPERS = Path(__file__).resolve().with_name("in_mineru")
PAGES = 3


def write_pdf(path):
    chance = random.Random(0)
    with PdfPages(path) as pdf:
        for _ in range(PAGES):
            page = Figure(figsize=(8.3, 11.7))
            for line in range(55):
                words = ("".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 9))) for _ in range(14))
                page.text(0.05, 0.97 - line / 58, " ".join(words), fontsize=11)
            pdf.savefig(page)


def parse(folder, environment, name, prefix):
    """The Markdown, the sizes of all OCR convolutions, and the time."""
    command = [*prefix, Path(sys.argv[1], "bin/mineru-kit").absolute(), "parse", "pages.pdf", "-o", f"{name}.md"]
    command += ["--tier", "basic", "--ocr-mode", "ocr"]
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, env={**environment, "OCR_SIZES": str(folder / name)}, check=True)
    return (folder / f"{name}.md").read_bytes(), (folder / name).read_text().split(), time.perf_counter() - start


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        environment = {**os.environ, "PYTHONPATH": str(HELPERS), "MINERU_HOME": scratch}
        environment.update(MINERU_MODEL_SMALL_BACKEND="torch", MINERU_MODEL_SOURCE="local")
        weights = [Path(sys.argv[1], "bin/python"), HELPERS / "random_weights.py", folder / "models"]
        subprocess.run(weights, env={**environment, "OCR_SIZES": os.devnull}, check=True)
        write_pdf(folder / "pages.pdf")
        plan = [*RUNNER, "job=warm_mineru", "device=cpu", "warm.mode=coverage", "hydra.run.dir=plan"]
        subprocess.run(plan, cwd=folder, stdout=subprocess.DEVNULL, check=True)
        warmed = {"-".join(key.split("-")[:8]) for key in (folder / "plan/conv_problems.txt").read_text().split()}
        under_exec = [*RUNNER, "exec", "--cache-dir", "cache", "--find-db", "plan/conv_problems.txt", "--"]
        outputs = []
        for name, prefix in (("plain", []), ("exec", under_exec)):
            markdown, sizes, seconds = parse(folder, environment, name, prefix)
            unwarmed = [size for size in sizes if size not in warmed]
            outputs.append(markdown)
            print(f"{name}: {len(sizes):,} OCR convolutions, {len(unwarmed):,} at unwarmed sizes, {seconds:.0f} s")
    print(f"Markdown: {len(outputs[0]):,} bytes, {'the same' if outputs[0] == outputs[1] else 'DIFFERENT'} under exec")
    if unwarmed or outputs[0] != outputs[1] or not outputs[0].strip():
        sys.exit("exec changed the output, left a convolution unwarmed, or there is no text to compare")


if __name__ == "__main__":
    main()
