"""The tests start some thousand programs, which would look for cycles again and again while they import torch."""

import gc

gc.set_threshold(100_000)
