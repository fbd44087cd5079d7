"""`job=restore_cache`: verifying bundles, and merging them into a cache."""

import re
import shutil
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from runner.backends import cache_folder, fingerprint
from runner.backends.registry import KERNEL_CACHES, VENDOR_CACHES, caches_in
from runner.backends.rocm import backend as miopen
from runner.errors import Refused
from runner.formats.files import ensure_writable, hash_path, only_writer, replacing, scratch_folder
from runner.formats.merging import merge_into
from runner.process import events
from runner.stages.embed.bundle.archive import Manifest, read_bundle, refuse_unusable, why_damaged
from runner.stages.embed.bundle.create import fingerprint_here
from runner.stages.embed.result import EmbedResult
from runner.stages.embed.settings import EmbedJob

_VENDOR_FILES = re.compile(rf"({'|'.join(VENDOR_CACHES)})/.*|.*(fdb\.txt|\.udb(\.txt)?|\.ukdb)")
# An ONNX graph is compiled where it runs. Its manifest says what it needs.
_PORTABLE_FILES = re.compile(
    rf"{cache_folder.PACKAGES}/[^/]+/(model\.onnx|graph\.py|manifest\.json|weights\.json|constants\.pt)"
)
_KEYED = tuple(f"{part}/" for part, cache in KERNEL_CACHES.items() if cache.names_its_hardware)
_OVERRIDE = "embed.force=true to restore it unchecked, as in an image build"


def restore(job: EmbedJob) -> EmbedResult:
    settings = job.embed
    manifests = {path: read_bundle(path) for path in settings.paths()}
    root = job.output_file() or cache_folder.default_cache_dir()
    result = EmbedResult(str(root), fingerprint=next(iter(manifests.values())).fingerprint)
    here = None if settings.force else fingerprint_here(job, _OVERRIDE)
    if here is None:
        result.notes.append("The fingerprint was not compared with this machine's.")
    else:
        _refuse_mismatch(manifests, here)
    names = sorted({name for manifest in manifests.values() for name in manifest.files})
    # Their names tell which release of a library the other files are for.
    find_dbs = [name for name in names if name.endswith("fdb.txt")]
    # For each file: the folder that it must stay inside, and its path.
    places = {name: (root, root / name) for name in names}
    for name in names:
        if name.startswith(f"{miopen.CACHE_PART}/"):
            places[name] = miopen.restore_path(name, find_dbs, job.output_file())
    bases = sorted({base for base, _ in places.values()})
    for base, path in places.values():
        if not path.resolve().is_relative_to(base.resolve()):
            raise Refused(f"{path} leads out of {base} through a link, and nothing is written outside it")
        if path.is_dir() or any(parent.is_file() for parent in path.parents):
            raise Refused(f"cannot write {path}: a file or folder is in the way")
    result.output = str(root if root in bases or not bases else miopen.user_db_folder())
    tally: Counter[str] = Counter()
    with ExitStack() as held:
        # A warm run locks the folder of its find-db.
        for folder in sorted({*bases, *(path.parent for _, path in places.values() if path.name.endswith("fdb.txt"))}):
            ensure_writable(folder, "the cache; embed.output chooses another")
            held.enter_context(only_writer(folder / cache_folder.LOCK, events.say))
        Path(result.output).mkdir(parents=True, exist_ok=True)
        for path, manifest in manifests.items():
            targets = {name: places[name][1] for name in manifest.files}
            with scratch_folder(Path(result.output)) as staging:
                read_bundle(path, staging)
                refuse_unusable(staging, path, here)
                tally += _merge(staging, targets, new_wins=settings.on_conflict == "last")
            result.items += manifest.items()
        for part, cache in caches_in(root).items():
            if paths := [path for name, (_, path) in places.items() if name.startswith(f"{part}/")]:
                result.cache_variables.update(cache.finish_restore(root, paths))
    if not cache_folder.read_stamp(Path(result.output)):
        cache_folder.write_stamp(Path(result.output), result.fingerprint)
    result.changed = bool(tally["files"] or tally["entries"])
    result.notes.append(f"Files added: {tally['files']:,}. Entries merged into existing files: {tally['entries']:,}.")
    if kept := tally["kept"]:
        result.notes.append(f"Files that differ and were kept: {kept:,}. embed.on_conflict=last replaces them.")
    events.produced(*{path for _, path in places.values() if path.exists()})
    return result


def _refuse_mismatch(manifests: dict[Path, Manifest], here: dict[str, str]) -> None:
    for path, manifest in manifests.items():
        tied = [name for name in manifest.files if not _PORTABLE_FILES.fullmatch(name) and not name.startswith(_KEYED)]
        ignored = fingerprint.HOST_FIELDS if all(map(_VENDOR_FILES.fullmatch, tied)) else ()
        then = {name: value for name, value in manifest.fingerprint.items() if name not in ignored}
        now = {name: value for name, value in here.items() if name not in ignored}
        if tied and (differences := fingerprint.differences(then, now)):
            raise Refused(f"{path} is for another machine: {'; '.join(differences)}. Use {_OVERRIDE}.")


def _merge(staging: Path, targets: dict[str, Path], new_wins: bool) -> Counter[str]:
    """Each file is written atomically, and a package's manifest last, so the cache is valid at every moment."""
    tally: Counter[str] = Counter()
    of_packages = {name for name in targets if name.startswith(f"{cache_folder.PACKAGES}/")}
    sound = {folder for folder in {targets[name].parent for name in of_packages} if not why_damaged(folder)}
    for name in sorted(targets, key=lambda name: name.endswith(cache_folder.PACKAGE_MANIFEST)):
        new, target = staging / name, targets[name]
        # Two builds of one package differ in their bytes, so their files must not be mixed.
        if target.parent in sound or hash_path(target) == hash_path(new):
            continue
        if target.exists() and (added := merge_into(target, new, new_wins)) is not None:
            tally["entries"] += added
        elif target.exists() and not (new_wins or name in of_packages):
            tally["kept"] += 1
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as scratch:
                shutil.move(new, scratch)
            tally["files"] += 1
    return tally
