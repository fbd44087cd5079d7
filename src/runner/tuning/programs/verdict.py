"""What became of one kind of module call: the package that serves it, or why it stays eager."""

from dataclasses import dataclass

from torch import nn

from ...serving.inputs import PAST, SOURCE
from ..find_or_build import Provided
from .call_tree import seconds_of
from .findings import ModuleFinding, ShapeFinding
from .ranges import Axes
from .recording import Kind, Shapes, Times


@dataclass
class Verdict:
    kind: Kind
    # The calls that no package around them serves.
    times: dict[Shapes, Times]
    modules: list[nn.Module]
    why_eager: str | None = None
    provided: Provided | None = None
    axes: Axes | None = None
    # Whether its parts are tried in its place.
    descends: bool = False

    @property
    def seconds(self) -> float:
        return seconds_of(self.times)

    @property
    def has_package(self) -> bool:
        return bool(self.provided and self.provided.manifest.engine)

    def serves(self, shapes: Shapes) -> bool:
        if not self.provided or not self.axes or self.kind.has_empty_input(shapes):
            return False
        return self.provided.serves(self.axes.shape_of(shapes))

    def finding(self, *, is_outermost: bool) -> ModuleFinding:
        name = self.kind.module_class.__name__
        finding = ModuleFinding(name, self.seconds, is_outermost, self.why_eager, len(self.times))
        if self.provided and self.axes:
            manifest, matched = self.provided.manifest, self.provided.validation.matched
            finding.package, finding.was_cached = self.provided.folder.name, self.provided.was_cached
            finding.is_new = self.provided.is_new
            finding.has_gradients_on = self.kind.gradients
            finding.engine, finding.speedups, finding.large_from = (
                manifest.engine_and_strategy,
                manifest.speedups,
                manifest.large_from,
            )
            finding.precision, finding.agreement = manifest.precision, manifest.agreement
            finding.speedup = self.provided.speedups.get(manifest.candidate)
            finding.size_axes = [axis for axis in self.axes.ranges if axis not in (PAST, SOURCE)]
            finding.axes = list(self.axes.ranges)
            for shapes, times in self.times.items():
                shape = self.axes.shape_of(shapes)
                finding.shapes.append(
                    ShapeFinding(list(shape), times.calls, self.serves(shapes), matched.get(shape, {}))
                )
        return finding
