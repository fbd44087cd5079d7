"""Timing one call on a device."""

import time
from collections.abc import Callable
from typing import TypeVar

from runner.workload.hardware import Device

T = TypeVar("T")


def timed(device: Device, call: Callable[[], T]) -> tuple[T, float]:
    device.synchronize()
    start = time.perf_counter()
    value = call()
    device.synchronize()
    return value, time.perf_counter() - start
