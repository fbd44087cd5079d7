"""`warm.budget_s`: the time that the warming itself may take."""

import time


class Budget:
    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._started: float | None = None
        self.used_up = False

    def allows(self, expected_s: float) -> bool:
        """Whether a piece of work would end in time. The clock starts at the first question, after the set-up."""
        self._started = self._started or time.monotonic()
        if self._seconds is not None and time.monotonic() - self._started + expected_s > self._seconds:
            self.used_up = True
            return False
        return True
