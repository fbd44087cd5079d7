"""A sweep's points: all combinations of the swept values, those that a sweeper plug-in asks for, or stored ones.

The values of a swept override are Hydra's own wherever Hydra can read the override.
"""

import dataclasses
import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, RangeSweep
from hydra.errors import HydraException

from runner.config.catalog import Catalog
from runner.config.composition import is_launch_setting, with_search_path
from runner.config.jobs import Setup, stored_text
from runner.config.launch import Launch, Outline, Single, outline
from runner.config.reading import trees
from runner.config.reading.overrides import Override, Swept, parse_override, quoted, text_of, unquoted
from runner.config.reading.yaml_files import read_config_file
from runner.errors import Refused, refusing
from runner.formats import typed
from runner.formats.redaction import HIDDEN, is_secret, redact_stored
from runner.formats.run_record import CONFIG_FILE, new_run_path

_DEFAULT_SUBDIR = "${hydra.job.num}"
MAX_POINTS = 10_000
# A point's swept values, and its outline.
_Outlined = tuple[dict[str, str], Outline]


@dataclass(frozen=True)
class Point:
    # The swept settings and their values here, as text.
    values: dict[str, str]
    work: Single
    subdir: str


@dataclass(frozen=True)
class Search:
    """A sweeper plug-in, which chooses each point from the results of earlier ones."""

    sweeper: dict[str, Any]
    objective: list[str]
    # The search space, in Hydra's grammar.
    arguments: list[str]
    fixed: list[Override]
    catalog: Catalog
    # The command's own words, from which `resume` composes more points.
    command: str
    # Checked before the sweeper starts, and never run.
    example: Point


@dataclass(frozen=True)
class Sweep:
    name: str
    directory: Path
    points: list[Point]
    launcher: dict[str, Any] | None = None
    # How many points a launcher gets at a time.
    batch_size: int | None = None
    search: Search | None = None
    setup: Setup = field(default_factory=Setup)

    @property
    def known_points(self) -> list[Point]:
        """The first stands for the whole sweep where Hydra has one config."""
        return [self.search.example] if self.search else self.points

    @property
    def files(self) -> list[Path]:
        return [file for point in self.points for file in point.work.files]

    @property
    def unread(self) -> dict[str, str]:
        first, *others = (point.work.unread for point in self.known_points)
        return {key: reason for key, reason in first.items() if all(key in unread for unread in others)}

    def stored(self) -> dict[str, Any]:
        launcher = trees.map_text(self.launcher, lambda _, text: redact_stored(text))
        stored = {"name": self.name, "points": [point.values for point in self.points], "launcher": launcher}
        added: dict[str, Any] = {"batch_size": self.batch_size} if self.batch_size else {}
        if any(point.subdir != str(index) for index, point in enumerate(self.points)):
            added["subdirs"] = [point.subdir for point in self.points]
        if search := self.search:
            of_search = {"command": search.command, "sweeper": search.sweeper, "objective": search.objective}
            added["search"] = trees.map_text(of_search, stored_text)
        return {**stored, **added, **self.setup.stored()}

    def point_for(self, words: Sequence[str]) -> Point:
        """The point that a sweeper asks for, as it would be the next one. It is not added."""
        assert self.search
        picks = list(map(parse_override, words))
        values, outlined = _outline_point(len(self.points), picks, [*self.search.fixed, *picks], self.search.catalog)
        return _finish_point(len(self.points), values, outlined, self.directory)


@dataclass(frozen=True)
class StoredSweep:
    """A sweep's own config.yaml lists the swept values; each point's settings are in the point's directory."""

    name: str
    points: list[dict[str, str]]
    launcher: dict[str, Any] | None = None
    batch_size: int | None = None
    subdirs: list[str] | None = None
    search: dict[str, Any] | None = None
    hydra: dict[str, Any] | None = None


def about_point(index: int, values: dict[str, str]) -> str:
    settings = " ".join(f"{key}={value}" for key, value in values.items())
    return f"point {index} ({settings})" if settings else f"point {index}"


def compose_sweep(shell: list[Override], catalog: Catalog, master: Launch, command: str) -> Sweep:
    """`master` is the launch without the swept settings, and `command` is the shell's words."""
    overrides = list(map(_as_in_a_point, _with_params(shell, master)))
    swept = [override for override in overrides if isinstance(override.value, Swept)]
    if launching := [override.key for override in swept if is_launch_setting(override)]:
        raise Refused(f"{launching[0]} cannot be swept over: it says how the whole sweep is launched")
    searched = with_search_path(catalog, overrides, catalog.primary)
    if master.plugin("sweeper"):
        combinations = [tuple(_first_choice(override, searched) for override in swept)]
    else:
        choices = [_sweep_choices(override, searched) for override in swept]
        total = math.prod(map(len, choices))
        if not 0 < total <= MAX_POINTS:
            raise Refused(f"the sweep has {total:,} points; it may have from 1 to {MAX_POINTS:,}")
        combinations = list(itertools.product(*choices))
    outlines = []
    for index, picks in enumerate(combinations):
        picked = {pick.key: pick for pick in picks}
        of_point = [picked.get(override.key, override) for override in overrides]
        outlines.append(_outline_point(index, picks, of_point, catalog))
    sweep = _finish_sweep(outlines, master)
    launch = outlines[0][1].launch.having("sweep.dir", str(sweep.directory))
    sweeper = launch.plugin("sweeper")
    objective = launch.switches.objective
    if not sweeper:
        if objective:
            raise Refused("objective is for a sweeper that optimises: add hydra/sweeper=optuna")
        return sweep
    arguments = [_word_for_sweeper(override, searched) for override in swept]
    if not objective:
        raise Refused("this sweeper needs a result field to optimise, such as objective=mean_step.step_us")
    sampler = sweeper.get("sampler")
    if isinstance(sampler, dict) and "seed" in sampler and sampler["seed"] is None:
        # With a seed, `resume` is asked for the same points again.
        sampler["seed"] = random.randrange(2**31)
    fields = [objective] if isinstance(objective, str) else objective
    fixed = [override for override in overrides if not isinstance(override.value, Swept)]
    search = Search(sweeper, fields, arguments, fixed, catalog, command, sweep.points[0])
    return dataclasses.replace(sweep, points=[], search=search)


def replay_sweep(config: Path, overrides: list[Override], catalog: Catalog, directory: Path | None = None) -> Sweep:
    """The stored points, also where a sweeper chose them. With `directory`, they stay where they are."""
    stored = typed.build(StoredSweep, read_config_file(config), str(config))
    outlines = []
    for index, values in enumerate(stored.points):
        for override in overrides:
            if override.key in values or isinstance(override.value, Swept):
                raise Refused(f"{override.key} cannot change in the replay of a sweep, whose points are fixed")
        subdir = stored.subdirs[index] if stored.subdirs else str(index)
        path = config.parent / subdir / CONFIG_FILE
        outlined = outline([_stored_source(path), *overrides], catalog).having("job.num", index)
        if outlined.launch.hydra["sweep"]["subdir"] == _DEFAULT_SUBDIR:
            outlined = outlined.having("sweep.subdir", subdir)
        outlines.append((values, outlined))
    if not outlines:
        if directory is None:
            raise Refused(f"{config} has no points: its sweeper never started one")
        return Sweep(stored.name, directory, [], stored.launcher)
    sweep = _finish_sweep(outlines, outlines[0][1].launch, stored.name, directory)
    batch_size = sweep.batch_size or stored.batch_size
    return dataclasses.replace(sweep, launcher=sweep.launcher or stored.launcher, batch_size=batch_size)


def load_point(directory: Path, hydra: dict[str, Any] | None = None) -> Single:
    """`hydra` replaces the config that callbacks get, of which the directory holds only a part."""
    work = outline([_stored_source(directory / CONFIG_FILE)], Catalog()).finish(directory)
    return dataclasses.replace(work, setup=dataclasses.replace(work.setup, hydra=hydra or work.setup.hydra))


def _stored_source(config: Path) -> Override:
    stored = read_config_file(config)
    if "points" in stored:
        raise Refused(f"{config} is a sweep, which cannot be a point of another")
    return Override("recipe" if "steps" in stored else "job", str(config))


def refuse_shared_folders(points: Sequence[Point]) -> None:
    owners: dict[Path, int] = {}
    for index, point in enumerate(points):
        if owners.setdefault(Path(point.subdir), index) != index:
            other = owners[Path(point.subdir)]
            raise Refused(f"hydra.sweep.subdir is '{point.subdir}' for points {other} and {index}; each needs its own")
    for folder, index in owners.items():
        if outer := owners.keys() & set(folder.parents):
            raise Refused(f"hydra.sweep.subdir puts point {index} inside point {owners[outer.pop()]}")


def _with_params(shell: list[Override], master: Launch) -> list[Override]:
    """As in Hydra, a swept setting stands where it was first named, with the value that was given last."""
    written = typed.build(dict[str, Any], master.hydra["sweeper"].get("params") or {}, "hydra.sweeper.params")
    params = [parse_override(f"{key}={text_of(master.hydra['sweeper']['params'][key])}") for key in written]
    swept_keys = {override.key for override in shell if isinstance(override.value, Swept)}
    for key in swept_keys:
        same = [override for override in shell if override.key == key]
        # A later value replaces an earlier one, but mappings are merged, and two sweeps look like a product.
        if len(same) > 1 and all(isinstance(override.value, Swept | dict) for override in same):
            raise Refused(f"{key} is given twice, and only the last would count; sweep each of its keys by itself")
    overrides = [*params, *shell]
    swept_keys.update(override.key for override in params)
    last = {override.key: override for override in overrides if override.key in swept_keys}
    return [
        last.pop(override.key, override)
        for override in overrides
        if override.key in last or override.key not in swept_keys
    ]


def _outline_point(index: int, picks: Sequence[Override], overrides: list[Override], catalog: Catalog) -> _Outlined:
    values = {pick.key: _label(pick) for pick in picks}
    with refusing(about_point(index, values), Refused):
        return values, outline(overrides, catalog).having("job.num", index)


def _finish_sweep(outlines: list[_Outlined], master: Launch, name: str = "", directory: Path | None = None) -> Sweep:
    first = outlines[0][1].launch
    for index, (values, outlined) in enumerate(outlines):
        for key, expected in (("launcher", first), ("sweeper", master), ("sweep.dir", first)):
            if trees.select(outlined.launch.hydra, key) != trees.select(expected.hydra, key):
                raise Refused(f"{about_point(index, values)} changes hydra.{key}, which is for the whole sweep")
    names = {outlined.name for _, outlined in outlines}
    name = name or (names.pop() if len(names) == 1 else "sweep")
    directory = directory or first.folder("sweep.dir") or new_run_path(name)
    points = [_finish_point(index, values, outlined, directory) for index, (values, outlined) in enumerate(outlines)]
    refuse_shared_folders(points)
    launch = first.having("sweep.dir", str(directory))
    size = launch.read("sweeper.max_batch_size") if not launch.plugin("sweeper") else None
    batch_size = None if size is None else max(typed.build(int, size, "hydra.sweeper.max_batch_size"), 0)
    setup = Setup(callbacks=points[0].work.setup.callbacks, hydra=typed.plain(launch.having("mode", "MULTIRUN").hydra))
    return Sweep(name, directory, points, launch.plugin("launcher"), batch_size or None, setup=setup)


def _finish_point(index: int, values: dict[str, str], outlined: Outline, directory: Path) -> Point:
    outlined = outlined.having("job.id", str(index)).having("mode", "MULTIRUN").having("sweep.dir", str(directory))
    with refusing(about_point(index, values), Refused):
        subdir = str(index)
        if outlined.launch.hydra["sweep"]["subdir"] != _DEFAULT_SUBDIR:
            subdir = typed.build(str, outlined.launch.read("sweep.subdir"), "hydra.sweep.subdir")
        if Path(subdir).is_absolute() or not Path(subdir).parts or ".." in Path(subdir).parts:
            raise Refused(f"hydra.sweep.subdir must be a folder inside the sweep's directory, not '{subdir}'")
        return Point(values, outlined.finish(directory / subdir), subdir)


def _label(pick: Override) -> str:
    text = text_of(pick.value)
    return HIDDEN if is_secret(pick.key, text) else redact_stored(text)


def _sweep_choices(override: Override, catalog: Catalog) -> list[Override]:
    parsed, parts = override.value.parsed, override.value.parts
    sweep = parsed.value() if parsed else None
    if isinstance(sweep, IntervalSweep):
        raise Refused(f"{override.key}: interval() needs a sweeper such as hydra/sweeper=optuna; or use range()")
    if isinstance(sweep, Glob):
        names = sweep.filter(catalog.repository.get_group_options(override.key.partition("@")[0]))
        if not names:
            raise Refused(f"{override.key}: glob() matches no option of a config group")
        return [_pick(override, name, name) for name in names]
    if isinstance(sweep, RangeSweep):
        # Before Hydra, which would list all values to shuffle them.
        _refuse_bad_range(override.key, sweep, MAX_POINTS)
    if parsed is None:
        return [_pick(override, part, text_of(part)) for part in parts]
    values = list(itertools.islice(parsed.sweep_iterator(), MAX_POINTS + 1))
    texts = [parsed._get_value_element_as_str(value) for value in values]
    return [_pick(override, value, text) for value, text in zip(parts or map(unquoted, values), texts, strict=True)]


def _first_choice(override: Override, catalog: Catalog) -> Override:
    """One value from a sweeper's search space, to check the job with."""
    sweep = override.value.parsed.value() if override.value.parsed else None
    if isinstance(sweep, RangeSweep):
        _refuse_bad_range(override.key, sweep, None)
    if isinstance(sweep, IntervalSweep | RangeSweep):
        # Optuna takes an interval between whole numbers for whole numbers.
        return parse_override(f"{override.key}={sweep.start:.15g}")
    return _sweep_choices(override, catalog)[0]


def _word_for_sweeper(override: Override, catalog: Catalog) -> str:
    parsed = override.value.parsed
    if parsed and not isinstance(parsed.value(), Glob):
        return str(override.word)
    listed = ",".join(quoted(text_of(choice.value)) for choice in _sweep_choices(override, catalog))
    return f"{override.word.partition('=')[0]}=choice({listed})"


def _as_in_a_point(override: Override) -> Override:
    """Hydra spells a sweep's fixed overrides anew, which shows in `override_dirname`."""
    if not override.word or override.removes or isinstance(override.value, Swept):
        return override
    try:
        parsed = OverridesParser.create().parse_override(override.word)
    except (HydraException, RecursionError):
        return override
    return _pick(override, override.value, parsed.get_value_element_as_str())


def _pick(override: Override, value: object, text: str) -> Override:
    return dataclasses.replace(override, value=value, word=f"{override.word.partition('=')[0]}={text}")


def _refuse_bad_range(key: str, sweep: RangeSweep, limit: int | None) -> None:
    if sweep.start is None or sweep.stop is None or not sweep.step:
        raise Refused(f"{key}: the step of a range() cannot be 0")
    if limit and not (sweep.stop - sweep.start) / sweep.step <= limit:
        raise Refused(f"{key}: more than {limit:,} values to sweep over, which is the limit")
