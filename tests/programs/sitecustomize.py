"""The tests start some thousand programs. Looking for cycles among torch's objects is a fifth of a short one's time."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
