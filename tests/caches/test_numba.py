import shutil
import subprocess

import pytest

pytestmark = pytest.mark.slow
MAIN = """
    import os, sys
    import numba, numpy
    import helpers
    from helpers import TABLE, tens

    SCALE = int(os.environ.get("SCALE", 1))

    @helpers.jit
    def total(x):
        return SCALE * (x + 1 + tens() + helpers.HUNDREDS + TABLE[1] + helpers.overloaded())

    print(total(float(sys.argv[1]) if sys.argv[1:] else 0))
"""
HELPERS = """
    import numba, numpy
    from numba.extending import overload

    HUNDREDS, TABLE = 100, numpy.array([0, 1000])
    jit = numba.njit(cache=True)

    @numba.njit
    def tens():
        return 10

    def overloaded():
        raise NotImplementedError

    import implementations
"""
IMPLEMENTATIONS = """
    import helpers, numba.extending

    @numba.extending.overload(helpers.overloaded)
    def implement():
        return lambda: 10000
"""
SIMPLE = """
    import numba, numpy

    @numba.njit(cache=True)
    def square(x):
        return numpy.sum(x * x)

    print(square(numpy.arange(4)))
"""


@pytest.fixture
def program(program):
    program.use("numba", "llvmlite")
    return program


def test_it_moves_and_a_change_in_any_file_is_compiled_again(program):
    for name, text in {"main.py": MAIN, "helpers.py": HELPERS, "implementations.py": IMPLEMENTATIONS}.items():
        program.write(name, text)
    assert program.warm().result["caches"]["numba"]["files"] == 1
    program.ship()
    assert program.bundled_files_with(program.shell.folder.name) == []
    output, report = program.run("numba")
    assert (output, report["hits"], report["misses"]) == ("11111", 1, 0)
    changes = [
        (lambda: program.edit("main.py", "+ 1 +", "+ 2 +"), "11112", "the source file has changed"),
        (lambda: program.edit("helpers.py", "return 10", "return 20"), "11122", "tens in total has changed"),
        (lambda: program.edit("helpers.py", "= 100,", "= 200,"), "11222", "HUNDREDS of helpers"),
        (lambda: program.edit("helpers.py", "1000", "2000"), "12222", "TABLE in total"),
        (lambda: program.edit("implementations.py", "10000", "20000"), "22222", "the overload implement"),
        (lambda: program.shell.env.update(SCALE="2"), "44444", "SCALE in total"),
    ]
    for change, expected, cause in changes:
        change()
        output, report = program.run("numba")
        assert (output, report["misses"]) == (expected, 1) and cause in report["missed"][0]["cause"]
    assert "the signature was (int64,) and is (float64,)" in program.run("numba", "0.5")[1]["missed"][0]["cause"]
    shutil.rmtree(program.shell.folder / program.cache)
    assert "the cache was emptied" in program.run("numba")[1]["missed"][0]["cause"]


def test_values_that_are_hard_to_find_count_too(program):
    main = """
        import sys, numba, maths.scale, wave

        EARLY = int(sys.argv[1])
        helper = numba.njit(lambda: EARLY)
        helper()
        EARLY = 0

        @numba.njit(cache=True)
        def total():
            return maths.scale.scale() + wave.LENGTH + helper()

        print(total(), numba.vectorize(["int64(int64)"])(lambda x: x)(0))
    """
    program.write("main.py", main)
    program.write("maths/scale.py", "import numba\n@numba.njit\ndef scale(): return 100")
    program.write("wave.py", "LENGTH = 10")
    assert program.run("numba", "1")[0] == "111 0"
    output, report = program.run("numba", "1")
    assert (output, report["hits"], report["misses"]) == ("111 0", 1, 2)
    assert program.run("numba", "2")[0] == "112 0"
    program.edit("wave.py", "10", "20")
    assert program.run("numba", "2")[0] == "122 0"
    program.edit("maths/scale.py", "100", "200")
    assert program.run("numba", "2")[0] == "222 0"


def test_a_closure_is_found_again_until_what_it_holds_changes(program):
    main = """
        import collections, enum, sys, numba, terms

        Pair, Mode = collections.namedtuple("Pair", "low high"), enum.IntEnum("Mode", {"ON": 1})

        def applying(term, mode=Mode.ON):
            @numba.njit(cache=True)
            def apply(x):
                return term(x) + Pair(0, 0).low + mode.value
            return apply

        made = {name: applying(getattr(terms, name)) for name in sys.argv[1:]}
        print([function(8) for function in made.values()], end=" ")
        if len(made) == 2:
            first, second = made.values()
            print(numba.njit(lambda x: (first(x), second(x)))(8))
    """
    terms = """
        import os, types, numba.extending

        SETTINGS = types.SimpleNamespace(steps={"less": int(os.environ.get("STEP", 1))})

        @numba.njit
        def halve(x):
            return x // 2

        @numba.njit
        def lower(x):
            return x - step()

        def step():
            raise NotImplementedError

        @numba.extending.overload(step)
        def choose():
            size = SETTINGS.steps["less"]
            return lambda: size
    """
    program.write("main.py", main)
    program.write("terms.py", terms)
    # In two processes, which would give their machine code the same name.
    assert [program.run("numba", name)[0] for name in ("halve", "lower")] == ["[5]", "[8]"]
    program.ship()
    output, report = program.run("numba", "halve", "lower")
    assert (output, report["hits"]) == ("[5, 8] (5, 8)", 2)
    assert [miss["cause"] for miss in report["missed"]] == ["it is not declared with cache=True"]
    program.shell.env["STEP"] = "3"
    assert program.run("numba", "lower")[0] == "[6]"
    program.edit("terms.py", "x // 2", "x // 4")
    output, report = program.run("numba", "halve")
    assert output == "[3]" and "term in applying.<locals>.apply has changed" in report["missed"][0]["cause"]


def test_a_folder_that_numba_has_filled_is_used_also_read_only(program):
    program.write("main.py", SIMPLE)
    program.plain(NUMBA_CACHE_DIR="mine")
    program.ship("mine")
    (program.shell.folder / "tmp").mkdir()
    program.shell.env["TMPDIR"] = str(program.shell.folder / "tmp")
    subprocess.run(["chmod", "-R", "a-w", program.shell.folder / program.cache], check=True)
    program.shell.obey_permissions()
    output, report = program.run("numba")
    assert (output, report["hits"], report["misses"]) == ("14", 1, 0)
    program.edit("main.py", "x * x", "x + x")
    output, report = program.run("numba")
    assert (output, report["misses"]) == ("12", 1)


def test_code_that_needs_more_of_numba_loads_too(program):
    main = """
        import numba, numpy

        @numba.njit(cache=True)
        def count(words):
            counts = {}
            for word in words.split():
                counts[word] = len(word)
            return counts

        @numba.njit(cache=True, parallel=True)
        def total(x):
            result = 0
            for index in numba.prange(len(x)):
                result += x[index]
            return result

        @numba.njit(cache=True)
        def halves(x):
            if x < 0:
                raise ValueError("negative")
            return numba.typed.List([x / 2])

        @numba.njit(cache=True)
        def solve(x):
            return numpy.median(numpy.linalg.solve(x @ x, numpy.sort(x[0])))

        assert solve(numpy.eye(2)) == 0.5
        print(list(halves(3)), dict(count("to be")), total(numpy.arange(5)))
        print(numba.vectorize(["int64(int64)"], cache=True)(lambda x: x + 1)(numpy.arange(2)))
        print(numba.njit(lambda: 3)())
    """
    program.write("main.py", main)
    (cold, _), (warm, report) = program.run("numba"), program.run("numba")
    assert cold == warm == "[1.5] {'to': 2, 'be': 2} 10\n[1 2]\n3" and report["hits"] == 5
    assert report["missed"] == [
        {"name": "<lambda> in main.py", "cause": "it is not declared with cache=True", "count": 1}
    ]


def test_the_recipe_fails_on_a_miss(program):
    program.write("main.py", SIMPLE)
    words = ["recipe=ship_program", "warm.script=app/main.py", "steps.warm.warm.cache_dir=cache"]
    assert "The program has compiled nothing." in program.shell.run(*words).out
    program.edit("main.py", "x * x", "x + x")
    for _ in range(2):
        assert "square in main.py (the source file has changed" in program.warm("warm.check=true", code=1).err
    program.edit("main.py", "cache=True", "")
    assert "not declared with cache=True" in program.shell.run(*words, code=1).err
