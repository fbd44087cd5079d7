"""`replay_mineru.py SHAPES.csv` sends each recorded shape to MinerU's networks on the GPU."""

import csv
import sys
from pathlib import Path

import torch

from runner.workload import mineru

networks = {"detector": mineru.detector().eval(), "recognizer": mineru.recognizer().half().eval()}
with Path(sys.argv[1]).open() as table, torch.inference_mode():
    for row in csv.DictReader(table):
        if row["network"] == "detector":
            source = torch.zeros(int(row["batch"]), 3, int(row["height"]), int(row["width"]))
        else:
            source = torch.zeros(int(row["lines"]), 3, 48, int(row["line_width"]), dtype=torch.float16)
        networks[row["network"]](source.to("cuda"))
