"""Reading a million recorded calls and choosing 16 buckets, against only reading them with `csv`.

python benchmarks/buckets.py
"""

import csv
import random
import tempfile
import time
from pathlib import Path

from jobs import compose


def main():
    chance = random.Random(0)
    calls = (f"{chance.randint(1, 6)},{min(319 + round(chance.lognormvariate(5.5, 1)), 2560)}\n" for _ in range(10**6))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "calls.csv")
        path.write_text("lines,line_width\n" + "".join(calls))
        start = time.perf_counter()
        (plan,) = compose("job=warm_mineru", f"shape_grid.file={path}", "warm.buckets.line_width=16").plans()
        ours = time.perf_counter() - start
        start = time.perf_counter()
        with path.open() as table:
            rows = sum(1 for _ in csv.DictReader(table))
        theirs = time.perf_counter() - start
    print(f"{rows:,} calls in {ours:.1f} s, {ours / theirs:.1f}x csv.DictReader's time")
    print(f"padding: {plan.buckets['line_width'].waste_pct:.1f}%")


if __name__ == "__main__":
    main()
