"""`warm.budget_s`: the time that the warming itself may take."""

import time


class Budget:
    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._started = self._asked = 0.0
        self.used_up = False

    def allows(self, expected_s: float) -> bool:
        """Whether a piece of work would end in time. The clock starts at the first call, after the set-up."""
        fits = self.has_room_for(expected_s)
        if not fits:
            self.used_up = True
        return fits

    def has_room_for(self, expected_s: float) -> bool:
        """The same for work that is optional, so that a run without it is still complete."""
        self._asked = time.monotonic()
        self._started = self._started or self._asked
        return self._seconds is None or time.monotonic() - self._started + expected_s <= self._seconds

    def refund(self) -> None:
        """Give back the time since the last `allows`. That work was cached, and must not use up the budget."""
        self._started += time.monotonic() - self._asked
