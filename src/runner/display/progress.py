"""Progress while a job runs: a bar on a terminal, plain lines in a pipe, and plain lines in the log either way."""

import time
from collections.abc import Callable

from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, SpinnerColumn, Task, TaskID
from rich.text import Text

from runner.display import terminal
from runner.display.numbers import duration

_SECONDS_BETWEEN_LINES = 15.0


class _Label(ProgressColumn):
    def render(self, task: Task) -> Text:
        return terminal.safe(task.description)


class _TimeLeft(ProgressColumn):
    def render(self, task: Task) -> Text:
        left_s = (task.fields["due"] or 0) - time.monotonic()
        return Text(f"about {duration(left_s)} left" if left_s >= 1 else "", "progress.remaining")


class LiveProgress:
    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        columns = (SpinnerColumn(), _Label(), BarColumn(20), MofNCompleteColumn(), _TimeLeft())
        self._bars = Progress(*columns, console=terminal.console, transient=True)
        self._on_terminal = terminal.console.is_terminal
        self._tasks: dict[str, tuple[TaskID, float]] = {}
        self._last_line = 0.0

    def __enter__(self) -> "LiveProgress":
        if self._on_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal:
            self._bars.stop()

    def say(self, text: str) -> None:
        self._log(text)
        terminal.line(text)

    def update(self, label: str, done: int, total: int, left_s: float | None) -> None:
        now = time.monotonic()
        if label not in self._tasks:
            self._tasks[label] = (self._bars.add_task(label, total=total, due=None), now)
        task, started = self._tasks[label]
        if done >= total:
            self._bars.remove_task(self._tasks.pop(label)[0])
            self.say(f"{label}: {f'{total:,} ' if total > 1 else ''}done in {duration(now - started)}")
            return
        self._bars.update(task, completed=done, due=left_s and now + left_s)
        if left_s is not None and (done == 0 or now - max(started, self._last_line) >= _SECONDS_BETWEEN_LINES):
            self._last_line = now
            text = f"{label}: {f'{done:,} of {total:,}, ' if total > 1 else ''}about {duration(left_s)} left"
            (self._log if self._on_terminal else self.say)(text)
