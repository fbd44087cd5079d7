"""The whole command on an Nsight export of up to a million kernels, against only fetching its rows with sqlite3.

python benchmarks/profile_database.py
"""

import sys
import tempfile
from pathlib import Path

from measuring import RUNNER, seconds_and_mib

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from made_profiles import nsight

FETCH = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1])
for (table,) in database.execute("SELECT name FROM sqlite_master").fetchall():
    database.execute(f"SELECT * FROM {table}").fetchall()
"""

if __name__ == "__main__":
    for kernels in (250_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            export = nsight(Path(folder, "export.sqlite"), steps=kernels // 2000, products=1999)
            ours, mib = seconds_and_mib([*RUNNER, "job=analyze_traces", f"profile.traces={export}"], folder)
            fetching, _ = seconds_and_mib([sys.executable, "-c", FETCH, export])
        print(f"{kernels:,} kernels: {ours:.1f} s and {mib:.0f} MiB, {ours / fetching:.1f}x the time of fetching")
