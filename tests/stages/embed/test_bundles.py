import hashlib
import io
import json
import os
import sqlite3
import tarfile
from contextlib import closing

import pytest
from support import ROCM, job, network

from runner.backends import cache_folder
from runner.errors import Refused
from runner.formats import merging
from runner.stages.embed.bundle import restore as restoring
from runner.stages.embed.run import run

FIND_DB = "miopen/db/gfx1100_48.HIP.3_5_0_abc.ufdb.txt"
KERNELS = "miopen/3.5.0/gfx1100_48.ukdb"


def open_kernels(cache, *names):
    (cache / KERNELS).parent.mkdir(parents=True, exist_ok=True)
    database = sqlite3.connect(cache / KERNELS)
    database.execute("PRAGMA journal_mode=WAL")
    columns = "id INTEGER PRIMARY KEY, kernel_name, kernel_args, kernel_blob, UNIQUE (kernel_name, kernel_args)"
    with database:
        database.execute(f"CREATE TABLE IF NOT EXISTS kern_db ({columns})")
        database.executemany("INSERT INTO kern_db VALUES (NULL, ?, '', ?)", [(name, cache.name) for name in names])
    return closing(database)


def make_cache(shell, name, *keys, gpu="gfx1100"):
    shell.write(f"{name}/{FIND_DB}", "".join(f"{key}={name}\n" for key in keys))
    with open_kernels(shell.folder / name, *keys):
        cache_folder.write_stamp(shell.folder / name, {"backend": "rocm", "gpu": gpu})
    return shell.folder / name


def entries(cache):
    with open_kernels(cache) as database:
        rows = sorted(
            f"{name}={blob}" for name, blob in database.execute("SELECT kernel_name, kernel_blob FROM kern_db")
        )
    assert rows == sorted((cache / FIND_DB).read_text().split())
    return rows


def bundle(*caches, name="bundle.tar.gz"):
    output = caches[0].parent / name
    run(job("job=bundle_cache", f"embed.inputs=[{','.join(map(str, caches))}]", f"embed.output={output}"), None)
    return output


def restore(path, target, *words):
    return run(
        job("job=restore_cache", f"embed.inputs={path}", f"embed.output={target}", "embed.force=true", *words), None
    )


def test_a_bundle_is_reproducible_and_holds_rows_that_are_still_in_the_log(shell):
    cache = make_cache(shell, "theirs", "a")
    for junk in (
        "miopen/db/.accel-runner.lock",
        "inductor/precompiled_headers/x.h.gch",
        "packages/half-built/model.pt2",
    ):
        shell.write(f"theirs/{junk}", "x")
    with open_kernels(cache, "b"):
        first = bundle(cache).read_bytes()
        os.utime(cache / FIND_DB, (1, 1))
        assert bundle(cache, name="again.tar.gz").read_bytes() == first
    with tarfile.open(shell.folder / "bundle.tar.gz") as archive:
        assert archive.getnames() == ["bundle.json", f"cache/{KERNELS}", f"cache/{FIND_DB}"]
    restore(shell.folder / "bundle.tar.gz", shell.folder / "ours")
    with open_kernels(shell.folder / "ours") as database:
        assert database.execute("SELECT count(*) FROM kern_db").fetchone() == (2,)


@pytest.mark.parametrize(("words", "winner"), [([], "ours"), (["embed.on_conflict=last"], "theirs")])
def test_restoring_merges_without_losing_an_entry(shell, words, winner):
    ours = make_cache(shell, "ours", "a", "b")
    restore(bundle(make_cache(shell, "theirs", "b", "c")), ours, *words)
    assert entries(ours) == ["a=ours", f"b={winner}", "c=theirs"]


def test_tuned_parameters_keep_their_problem(tmp_path):
    for name, sizes in (("ours", [1]), ("theirs", [2, 1])):
        with closing(sqlite3.connect(tmp_path / name)) as database, database:
            database.execute("CREATE TABLE config (id INTEGER PRIMARY KEY, size UNIQUE)")
            database.execute(
                "CREATE TABLE perf_db (id INTEGER PRIMARY KEY, solver, config, params, UNIQUE (solver, config))"
            )
            for size in sizes:
                row = database.execute("INSERT INTO config VALUES (NULL, ?)", (size,)).lastrowid
                database.execute("INSERT INTO perf_db VALUES (NULL, 's', ?, ?)", (row, f"{name} {size}"))
    assert merging.merge_into(tmp_path / "ours", tmp_path / "theirs", new_wins=False) == 1
    with closing(sqlite3.connect(tmp_path / "ours")) as database:
        rows = database.execute("SELECT size, params FROM perf_db JOIN config ON config.id = config ORDER BY size")
        assert rows.fetchall() == [(1, "ours 1"), (2, "theirs 2")]


def test_caches_are_bundled_together_only_from_one_kind_of_machine(shell):
    one, two = make_cache(shell, "one", "a"), make_cache(shell, "two", "b")
    restore(bundle(one, two), shell.folder / "both")
    assert entries(shell.folder / "both") == ["a=one", "b=two"]
    with pytest.raises(Refused, match="gpu was gfx1100 and is gfx942"):
        bundle(one, make_cache(shell, "three", "c", gpu="gfx942"))


def test_an_interrupted_restore_leaves_the_old_cache_whole(shell, monkeypatch):
    ours, packed = make_cache(shell, "ours", "a"), bundle(make_cache(shell, "theirs", "b"))

    def merge_until_the_find_db(target, new, new_wins):
        if target.name.endswith(".txt"):
            raise KeyboardInterrupt
        return merging.merge_into(target, new, new_wins)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(restoring, "merge_into", merge_until_the_find_db)
        restore(packed, ours)
    assert (ours / FIND_DB).read_text() == "a=ours\n"
    restore(packed, ours)
    assert entries(ours) == ["a=ours", "b=theirs"]


@pytest.mark.parametrize(
    ("name", "content", "kind", "message"),
    [
        ("../escaped", b"x", tarfile.REGTYPE, "not a path inside"),
        ("/absolute", b"x", tarfile.REGTYPE, "not a path inside"),
        ("link", b"", tarfile.SYMTYPE, "not the plain file"),
        ("changed", b"y", tarfile.REGTYPE, "checksum"),
    ],
)
def test_a_bad_bundle_is_refused_before_anything_is_written(tmp_path, name, content, kind, message):
    listed = {"size_bytes": 1, "sha256": hashlib.sha256(b"x").hexdigest()}
    manifest = json.dumps({"format": 1, "fingerprint": {}, "files": {"good": listed, name: listed}}).encode()
    with tarfile.open(tmp_path / "bad.tar.gz", "w:gz") as archive:
        for path, data in (("bundle.json", manifest), ("cache/good", b"x"), (f"cache/{name}", content)):
            entry = tarfile.TarInfo(path)
            entry.size, entry.type = len(data), kind if path.endswith(name) else tarfile.REGTYPE
            archive.addfile(entry, io.BytesIO(data))
    with pytest.raises(Refused, match=message):
        restore(tmp_path / "bad.tar.gz", tmp_path / "deep" / "target")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.tar.gz"]


def test_a_cut_off_bundle_and_a_link_out_of_the_target(shell):
    packed = bundle(make_cache(shell, "theirs", "a"))
    with pytest.raises(Refused, match="not a whole bundle"):
        restore(shell.write("cut.tar.gz", packed.read_bytes()[:-5]), shell.folder / "ours")
    shell.write("ours/other", "")
    (shell.folder / "ours/miopen").symlink_to(shell.folder / "theirs/miopen")
    with pytest.raises(Refused, match="through a link"):
        restore(packed, shell.folder / "ours")


def test_a_mismatch_is_named_and_an_image_build_restores_to_miopens_own_folders_without_torch(shell):
    words = ["job=restore_cache", f"embed.inputs={bundle(make_cache(shell, 'theirs', 'a'))}"]
    assert "backend was rocm and is cpu here" in shell.refused(*words, "device=cpu")
    shell.write("poison/torch.py", "raise SystemExit(99)")
    shell.run(*words, "embed.force=true", env={"PYTHONPATH": str(shell.folder / "poison")})
    assert (shell.folder / "home/.config/miopen/gfx1100_48.HIP.3_5_0_abc.ufdb.txt").read_text() == "a=theirs\n"
    assert (shell.folder / "home/.cache/miopen/3.5.0.abc/gfx1100_48.ukdb").is_file()


NEW_FIND_DB, NEW_KERNELS = "gfx110060.HIP.3_6_2_f0.ufdb.txt", "3.6.2.f0/gfx1100_48.ukdb"


@pytest.mark.parametrize(
    "kernels",
    [f"miopen/3.6.2/{NEW_KERNELS}", f"kernels/{NEW_KERNELS}", "miopen/3.6.2/gfx1100_48.ukdb"],
    ids=["cache-dir", "own-folder", "first-release-bundle"],
)
def test_a_newer_miopen_finds_its_kernels_after_a_restore_and_no_stamp_is_left(shell, kernels):
    for name in (f"miopen/db/{NEW_FIND_DB}", kernels, "miopen/db/miopen-lockfiles/x", "miopen/db/exec-misses.txt"):
        shell.write(f"theirs/{name}", "a=b\n")
    cache_folder.write_stamp(shell.folder / "theirs", {"backend": "rocm"})
    packed, ours = bundle(shell.folder / "theirs"), shell.folder / "ours"
    shell.write(f"ours/miopen/db/{NEW_FIND_DB}.time", "123")
    assert restore(packed, ours).cache_variables["MIOPEN_CUSTOM_CACHE_DIR"] == str(ours / "miopen/3.6.2")
    files = {str(path.relative_to(ours)) for path in ours.glob("miopen/**/[!.]*") if path.is_file()}
    assert files == {f"miopen/db/{NEW_FIND_DB}", f"miopen/3.6.2/{NEW_KERNELS}"}

    words = ["job=restore_cache", f"embed.inputs={packed}", "embed.force=true"]
    done = shell.run(*words, env={"MIOPEN_CUSTOM_CACHE_DIR": str(shell.folder / "custom")})
    assert (shell.folder / "custom" / NEW_KERNELS).is_file() and "python -m runner exec --" in done.out


@pytest.mark.slow
@pytest.mark.parametrize("device", [["device=cpu"], ROCM], ids=["package", "miopen"])
def test_shipping(shell, device):
    small = [f"steps.warm.{word}" for word in ("model=null", *network("Small")[1:])]
    forced = [] if device == ROCM else ["steps.warm.warm.engines=[onnxruntime]", "steps.warm.warm.min_speedup=0"]
    done = shell.run("recipe=ship_mineru", *device, *small, *forced)
    verified = done.json("verify/result.json")
    assert verified["cache_dir"].startswith(str(done.directory))
    assert (verified["shapes_cached"], verified["shapes_planned"], verified["persistent"]) == (4, 4, True)


def test_miopens_files_are_known_wherever_they_lie_and_no_other_file_is_dropped(shell):
    cache = make_cache(shell, "theirs", "a")
    (cache / "miopen").rename(cache / "volume")
    restore(bundle(cache), shell.folder / "ours")
    assert entries(shell.folder / "ours") == ["a=theirs"]
    shell.write("theirs/engine.plan", "one")
    with pytest.raises(Refused, match="can hold only one"):
        bundle(cache, shell.write("other/engine.plan", "two").parent)
