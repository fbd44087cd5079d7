"""Operators' arguments and collectives' messages. Each distinct one is parsed once."""

import json
import re
from collections import defaultdict
from itertools import count
from typing import Any

import msgspec
import numpy as np

from runner.traces.intervals import Ints
from runner.traces.read.chrome_events import NOTHING, Arguments, Event
from runner.traces.trace import Inputs, Message

# Only for these do the values of arguments change the arithmetic. Other operators have thousands of distinct values.
_VALUES_MATTER = re.compile("conv|attention|attn")


class Details:
    def __init__(self) -> None:
        self._numbers: dict[Any, int] = defaultdict(count().__next__)
        self._keeps_values: dict[str, bool] = {}

    def of(self, events: list[Event], arguments: list[Arguments]) -> Ints:
        numbers, found = self._numbers, np.full(len(events), -1, np.int32)
        with_inputs = [index for index, args in enumerate(arguments) if args.shapes is not NOTHING]
        for name in {events[index].name for index in with_inputs} - self._keeps_values.keys():
            self._keeps_values[name] = bool(_VALUES_MATTER.search(name))
        keeps_values = self._keeps_values
        found[with_inputs] = [
            numbers[
                bytes((args := arguments[index]).shapes),
                bytes(args.types),
                bytes(args.values) if keeps_values[events[index].name] else b"null",
            ]
            for index in with_inputs
        ]
        for index in [index for index, args in enumerate(arguments) if args.collective or args.data_type]:
            found[index] = numbers[_message(events[index].name, arguments[index])]
        return found

    def parsed(self) -> list[Inputs | Message]:
        return [key if isinstance(key, Message) else _inputs(*key) for key in self._numbers]


def _message(name: str, args: Arguments) -> Message:
    sizes = [size for size in (args.elements_in, args.elements_out, args.count) if type(size) is int]
    return Message(
        collective=str(args.collective or name),
        elements=max(sizes, default=None),
        dtype=str(args.dtype or args.data_type),
        group_size=args.group_size if type(args.group_size) is int else None,
        group=str(args.group),
    )


def _shape(sizes: Any) -> list[Any]:
    """A tensor's sizes, or those of a list of tensors. Empty if they are no whole numbers."""
    try:
        return msgspec.convert(sizes, list[int | list[int]], strict=False)
    except msgspec.ValidationError:
        return []


def _inputs(*texts: bytes) -> Inputs:
    return as_inputs(*(json.loads(text.decode(errors="replace")) for text in texts))


def as_inputs(shapes: Any, types: Any, values: Any) -> Inputs:
    if isinstance(shapes, str):
        # Ascend writes "2,3;\r\n3,4".
        shapes = [[int(size) for size in re.findall(r"\d{1,18}", shape)] for shape in shapes.split(";")]
        types = [kind.strip() for kind in types.split(";")] if isinstance(types, str) else types
    shapes = [_shape(shape) for shape in shapes] if isinstance(shapes, list) else []

    def for_each(texts: Any) -> list[str]:
        return [*map(str, texts if isinstance(texts, list) else []), *[""] * len(shapes)][: len(shapes)]

    return Inputs(shapes, for_each(types), for_each(values))
