"""Generating and compiling a header against `vector` and `xxd -i`, and generating at two sizes.

python benchmarks/embed_headers.py
"""

import random
import subprocess
import tempfile
import time
from pathlib import Path

from measuring import RUNNER, seconds_and_mib

from runner.stages.embed.header.write import write_header
from runner.stages.embed.settings import EmbedSettings


def random_file(path, mib):
    chance = random.Random(0)
    with path.open("wb") as file:
        file.writelines(chance.randbytes(2**20) for _ in range(mib))
    return path


def generate(source, kind):
    header = source.with_name(f"{kind}.h")
    start = time.perf_counter()
    if kind == "xxd":
        subprocess.run(["xxd", "-i", source.name, header.name], cwd=source.parent, check=True)
    else:
        write_header(EmbedSettings(inputs=str(source), raw=True, format=kind, append=False), header)
    return time.perf_counter() - start


def generate_and_compile(source, kind):
    start = time.perf_counter()
    generate(source, kind)
    source.with_name("main.cpp").write_text(
        f'#include "{kind}.h"\nint main(int n, char**) {{ return {source.name}[n]; }}\n'
    )
    subprocess.run(["g++", "-c", "main.cpp"], cwd=source.parent, check=True)
    return time.perf_counter() - start


def main():
    with tempfile.TemporaryDirectory() as scratch:
        source = random_file(Path(scratch, "blob"), 8)
        times = {kind: generate_and_compile(source, kind) for kind in ("string", "vector", "xxd", "incbin")}
        print(", ".join(f"{kind} {seconds:.2f} s" for kind, seconds in times.items()))
        vector, xxd = (times[peer] / times["string"] for peer in ("vector", "xxd"))
        print(f"string: {vector:.0f}x vector, {xxd:.0f}x xxd (targets 10)")
        figures = []
        for mib in (32, 320):
            Path(scratch, "string.h").unlink()
            seconds = generate(random_file(source, mib), "string")
            command = [*RUNNER, "job=embed_cache", "embed.raw=true", "embed.inputs=blob"]
            figures.append((seconds, seconds_and_mib(command, cwd=scratch)[1]))
            print(f"{mib} MiB: {seconds:.2f} s, {figures[-1][1]:.0f} MiB")
        time_ratio, memory_ratio = (large / small for small, large in zip(*figures, strict=True))
        print(f"ten times the input: {time_ratio:.1f}x the time, {memory_ratio:.2f}x the memory")


if __name__ == "__main__":
    main()
