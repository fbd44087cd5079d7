"""`warm.budget_s`: the time that the warming itself may take."""

import time


class Budget:
    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._started = self._asked = 0.0
        self.used_up = False

    def allows(self, expected_s: float) -> bool:
        """Whether a piece of work would end in time. The clock starts at the first call, after the set-up."""
        self._asked = time.monotonic()
        self._started = self._started or self._asked
        if self._seconds is not None and time.monotonic() - self._started + expected_s > self._seconds:
            self.used_up = True
            return False
        return True

    def refund(self) -> None:
        """Give back the time since the last `allows`. That work was cached, and must not use up the budget."""
        self._started += time.monotonic() - self._asked
