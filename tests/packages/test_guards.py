"""What a trial call records, what it stops, and that the guard sees each kind of change."""

import collections
import contextvars
import copy
import ctypes
import dataclasses
import functools
import gc
import itertools
import json
import logging
import os
import random
import sys
import threading
import time
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from changes_to_try import ATTRIBUTE_CHANGES, WEIGHT_CHANGES
from programs import changing_nets
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

from runner.packages.call import Parameters
from runner.packages.guards.reads import Guard
from runner.packages.guards.tracing.read_log import ReadLog
from runner.packages.guards.tracing.tracer import Tracer
from runner.packages.guards.weight_writes import WeightWrites

CPU = torch.device("cpu")
X = torch.ones(2, 4)
pytestmark = pytest.mark.usefixtures("without_gradients")


def traced(module, *args):
    log = ReadLog(module)
    with Tracer(log, CPU) as call:
        call(type(module).forward, module, *args)
    # As from a manifest.
    return Guard([type(read)(*json.loads(json.dumps(read))) for read in log.reads]), call.result


@pytest.mark.parametrize("change", ATTRIBUTE_CHANGES)
def test_a_change_to_the_module_is_seen_in_it_and_in_a_copy(change):
    module = changing_nets.Options().eval()
    guard, _ = traced(module, torch.tensor([1, 2]))
    other = copy.deepcopy(module)
    assert guard.difference(module) is None and Guard(guard.reads).difference(other) is None
    for changed in (module, other):
        ATTRIBUTE_CHANGES[change](changed)
    assert guard.difference(module) and Guard(guard.reads).difference(other)


SETUP = """
@dataclasses.dataclass
class Defaults:
    scale: float = 1.0
class Slots:
    __slots__ = ("scale",)
class Base(nn.Module):
    def forward(self, x): return x
class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x): return x * FACTOR
class Lookup:
    def __getitem__(self, key): return FACTOR
def helper(x, scale=1.0): return x * scale
def options(): return CFG
def scales_in(table): return [table[key] for key in ["scale"]]
@functools.cache
def cached_settings(): return types.SimpleNamespace(scale=1.0)
def closure():
    scale = 1.0
    def get(): return scale
    return get
FACTOR, CFG = 1.0, types.SimpleNamespace(model=types.SimpleNamespace(scale=1.0), part_2=1.0, unread=0)
TABLE, ROWS, PRIOR = {"scale": 1.0, "password": "hunter2"}, [[1.0], [2.0]], np.ones(4, dtype=np.float32)
slots, local, variable, get_scale = Slots(), threading.local(), contextvars.ContextVar("scale", default=1.0), closure()
slots.scale = local.scale = 1.0
partial, chain = functools.partial(helper, scale=1.0), collections.ChainMap({}, TABLE)
lookup, TENSOR, NAMES = Lookup(), torch.ones(1), {Base, "first"}
library = types.ModuleType("library")
library.SCALE = 1.0
cached_settings()
class Net(Base):
    factor = 1.0
    def __init__(self):
        super().__init__()
        self.people, self.name, self.flag = ["alice"], "scale", True
    @property
    def gain(self): return CFG.model.scale
    def forward(self, x):
        {body}
net = Net()
"""
# What `forward` computes, and a change that makes it give another result.
READS = {
    "x * FACTOR": "FACTOR = 2.0",
    "x * CFG.model.scale": "CFG.model.scale = 2.0",
    "x * options().model.scale": "CFG.model.scale = 2.0",
    "x * (CFG or None).model.scale": "CFG.model.scale = 2.0",
    "x * next(iter([CFG.model])).scale": "CFG.model.scale = 2.0",
    "x * self.gain": "CFG.model = types.SimpleNamespace(scale=2.0)",
    "x * getattr(CFG, f'part_{len(x)}')": "CFG.part_2 = 2.0",
    "x * getattr(CFG, 'PART_2'.lower())": "CFG.part_2 = 2.0",
    "x * vars(CFG)['part_2']": "CFG.part_2 = 2.0",
    "x * getattr(CFG, 'later', 1)": "CFG.later = 2",
    "x * library.SCALE": "library.SCALE = 2.0",
    "x * self.factor": "Net.factor = 2.0",
    "x * type(self).factor": "Net.factor = 2.0",
    "x * Defaults.scale": "Defaults.scale = 2.0",
    "x * Defaults().scale": "Defaults.__init__.__defaults__ = (2.0,)",
    "x * slots.scale": "slots.scale = 2.0",
    "x * local.scale": "local.scale = 2.0",
    "x * variable.get()": "variable.set(2.0)",
    "x * get_scale()": "get_scale.__closure__[0].cell_contents = 2.0",
    "x * cached_settings().scale": "cached_settings().scale = 2.0",
    "x * TABLE['scale']": "TABLE['scale'] = 2.0",
    "x * TABLE[self.name]": "TABLE['scale'] = 2.0",
    "x * scales_in(TABLE)[0]": "TABLE['scale'] = 2.0",
    "x * TABLE.get('later', 1)": "TABLE['later'] = 2",
    "x * (1 + ('later' in TABLE))": "TABLE['later'] = 2",
    "x * (1 + ('later' in NAMES))": "NAMES.add('later')",
    "x * (1 + (Base in NAMES))": "NAMES.remove(Base)",
    "x * chain['scale']": "chain['scale'] = 2.0",
    "x * lookup[0]": "FACTOR = 2.0",
    "x * torch.tensor(ROWS)": "ROWS[1][0] = 3.0",
    "x * sum(row[0] for row in ROWS)": "ROWS.append([3.0])",
    "x * len(self.people)": "net.people.append('bob')",
    "x * float(os.environ.get('GUARD_TEST', '1'))": "os.environ['GUARD_TEST'] = '2'",
    "x * float(os.getenv('GUARD_TEST', '1'))": "os.environ['GUARD_TEST'] = '2'",
    "x * torch.from_numpy(PRIOR)": "PRIOR[2] = 2",
    "x * float(PRIOR.sum())": "PRIOR[2] = 2",
    "x * float(TENSOR)": "TENSOR.data[0] = 2",
    "x * TENSOR.tolist()[0]": "TENSOR.data[0] = 2",
    "helper(x)": "helper = lambda x: -x",
    "helper(x=x)": "helper.__code__ = (lambda x, scale=1.0: -x).__code__",
    "helper(*[x])": "helper.__defaults__ = (2.0,)",
    "partial(x)": "partial.keywords['scale'] = 2.0",
    "super().forward(x)": "Base.forward = lambda self, x: -x",
    "Doubling.apply(x)": "FACTOR = 2.0",
    "torch.utils.checkpoint.checkpoint(lambda y: y * FACTOR, x, use_reentrant=False)": "FACTOR = 2.0",
    "F.gelu(x)": "patch.setattr(F, 'gelu', torch.tanh)",
    "(x + 1).softmax(1)": "patch.setattr(torch.Tensor, 'softmax', torch.Tensor.cumsum, raising=False)",
    "x * abs(-2)": "abs = lambda number: number",
    "x * torch.ones(4)": "torch.set_default_dtype(torch.float64)",
}


@pytest.fixture
def program(monkeypatch):
    monkeypatch.setenv("GUARD_TEST", "")
    monkeypatch.delenv("GUARD_TEST")

    def make(body):
        module = types.ModuleType("users_program")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        used = (
            collections,
            contextvars,
            dataclasses,
            functools,
            itertools,
            logging,
            os,
            random,
            threading,
            time,
            types,
        )
        vars(module).update({part.__name__: part for part in used}, np=np, torch=torch, nn=nn, F=F, patch=monkeypatch)
        exec(compile(SETUP.replace("{body}", body), "users_program.py", "exec"), vars(module))
        return module

    yield make
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("expression", READS)
def test_each_way_to_read_a_value_is_guarded(program, expression):
    scope = program(f"return {expression}")
    before = scope.net(X)
    guard, result = traced(scope.net, X)
    assert (result.problem, guard.difference(scope.net)) == (None, None)
    exec(READS[expression], vars(scope))
    after = scope.net(X)
    assert before.dtype != after.dtype or not torch.equal(before, after)
    assert guard.difference(scope.net) and Guard(guard.reads).difference(scope.net)


@pytest.mark.parametrize("folder", ["torchextras", "mine/numpy", "transformers_extras"])
def test_code_is_traced_whatever_its_package_is_called_and_wherever_it_lies(folder):
    file = Path(torch.__file__).parents[1] / folder / "net.py"
    source = "def forward(self, x): return x * FACTOR\n"
    source += "def cached(self, x): return x * scale(2)\nscale = cache(lambda n: n)"
    scope = {"__name__": folder.replace("/", ".") + ".net", "FACTOR": 1.0, "cache": functools.cache}
    exec(compile(source, str(file), "exec"), scope)
    net, cached = (type("Net", (nn.Module,), {"forward": scope[name]})() for name in ("forward", "cached"))
    guard, _ = traced(net, X)
    scope["FACTOR"] = 2.0
    assert guard.difference(net) == "FACTOR is different" and "cannot be checked" in traced(cached, X)[1].problem


def test_a_known_library_is_known_outside_site_packages(tmp_path, monkeypatch):
    library = types.ModuleType("timm")
    library.__path__, library.cache = [str(tmp_path / "timm")], functools.cache
    monkeypatch.setitem(sys.modules, "timm", library)
    source = "def forward(self, x): return x * scale(2)\nscale = cache(lambda n: n)"
    exec(compile(source, str(tmp_path / "timm/net.py"), "exec"), vars(library))
    assert traced(type("Net", (nn.Module,), {"forward": library.forward})(), X)[1].problem is None


def test_only_what_was_read_counts_and_no_value_is_kept(program):
    scope = program("return x * TABLE['scale'] * TABLE[self.name] * len(self.people) * CFG.model.scale")
    guard, _ = traced(scope.net, X)
    assert not any(word in json.dumps(guard.reads) for word in ("hunter2", "password", "alice", "unread"))
    exec("TABLE['password'] = 'other'; CFG.unread = 1; net.people[0] = 'bob'; net.flag = False", vars(scope))
    scope.CFG.model.scale = float("1.0")
    assert guard.difference(scope.net) is None and Guard(guard.reads).difference(scope.net) is None
    scope.CFG.model.scale = 1
    assert guard.difference(scope.net) == "CFG.model.scale is different"
    scope.CFG.model.scale = 1.0
    assert guard.difference(scope.net) is None


def test_a_registry_may_grow_while_it_holds_what_was_looked_up(program):
    scope = program("return x * (Base in NAMES) * ('first' in NAMES) * ('later' not in NAMES)")
    guard, _ = traced(scope.net, X)
    scope.NAMES.update({scope.Slots, "second"})
    assert guard.difference(scope.net) is None and Guard(guard.reads).difference(scope.net) is None
    assert "first" not in json.dumps(guard.reads)


# What `forward` does besides computing, and what the trial says of it.
EFFECTS = {
    "print('hello')": "it calls print",
    "open('audit.log', 'a').write('x')": "it calls open",
    "np.save('audit', PRIOR)": "it calls open",
    "torch.save(x, 'audit.pt')": "it reads or writes a file",
    "os.mkdir('audit')": "it calls posix.mkdir",
    "os.path.exists('flag')": "it calls posix.stat",
    "x = x * time.time()": "it calls time.time",
    "logging.getLogger('guards').error('hello')": "which a package would leave out",
    "threading.Thread(target=print).start()": "which a package would leave out",
    "self.calls = 1": "each call sets calls",
    "self.factor += 1": "each call sets factor",
    "setattr(CFG, 'unread', x)": "each call sets CFG.unread",
    "self.people.append(x)": "each call sets people",
    "TABLE['last'] = x": "each call sets TABLE",
    "Net.factor = 2.0": "factor",
    "slots.scale += 1": "each call sets slots.scale",
    "PRIOR[0] += 1": "each call sets PRIOR",
    "global FACTOR; FACTOR += 1": "each call sets FACTOR",
    "variable.set(3.0)": "each call sets scale",
    "x = x + torch.rand(4)": "it draws random numbers",
    "x = x + random.random()": "random",
    "x = x + np.random.rand()": "random",
    "next(COUNTER)": "whose state cannot be checked",
    "x = x + GENERATOR.random()": "GENERATOR",
    "helper_with_cache(3)": "whose contents cannot be checked",
    "try: print(1)\n        finally: open('audit.log', 'w')": "it calls print",
    "try: print(1)\n        except BaseException: open('audit.log', 'w')": "it calls print",
    "if not torch.compiler.is_compiling() and x.isnan().any(): raise ValueError": "except when exported",
}


@pytest.mark.parametrize("statement", EFFECTS)
def test_a_side_effect_is_found_and_does_not_happen(program, statement, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    scope = program(f"{statement}\n        return x")
    exec("COUNTER, GENERATOR = itertools.count(), np.random.default_rng(0)", vars(scope))
    exec(compile("helper_with_cache = functools.cache(lambda size: size)", "users_program.py", "exec"), vars(scope))

    def state():
        generators = torch.get_rng_state().tolist(), random.getstate(), scope.GENERATOR.bit_generator.state
        objects = vars(scope.net), scope.TABLE, scope.CFG, scope.PRIOR, scope.COUNTER, scope.variable.get()
        return repr((objects, generators, scope.FACTOR, scope.Net.factor, scope.slots.scale))

    before = state()
    assert EFFECTS[statement] in traced(scope.net, X)[1].problem
    assert state() == before and not list(tmp_path.iterdir()) and capsys.readouterr().out == "" and not caplog.records


def test_a_lock_a_silent_logger_and_a_value_that_is_set_back_are_no_side_effects(program):
    body = "with LOCK: self.flag = False; LOG.debug('hello'); self.flag = True\n        return x"
    scope = program(body)
    scope.LOCK, scope.LOG = threading.Lock(), logging.Logger("quiet", logging.INFO)
    scope.net(X)
    guard, result = traced(scope.net, X)
    assert (result.problem, guard.difference(scope.net)) == (None, None)
    scope.LOG.level = logging.DEBUG
    scope.LOG._cache.clear()
    assert guard.difference(scope.net)


def test_a_garbage_collection_does_not_count_as_part_of_the_call(program):
    scope = program("return x * len([[] for _ in range(5000)])")
    callback = lambda *_: time.time()  # noqa: E731
    gc.callbacks.append(callback)
    try:
        assert traced(scope.net, X)[1].problem is None and gc.isenabled()
    finally:
        gc.callbacks.remove(callback)


def test_a_trial_puts_the_modules_tensors_back_and_names_them():
    module = changing_nets.Stateful()
    before = copy.deepcopy(module.state_dict())
    guard, result = traced(module, {"state": torch.randn(3, 4)})
    changed = {guard.reads[position].key: in_place for position, in_place in result.state.items()}
    assert changed == {"offset": True, "ready": True, "total": True, "calls": False} and not result.problem
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    norm = nn.BatchNorm1d(4)
    assert len(traced(norm, torch.randn(3, 4))[1].state) == 3 and not norm.running_mean.any()


def test_a_guard_keeps_neither_the_module_nor_its_old_weights_alive():
    module = nn.Sequential(nn.Linear(600, 600))
    guard, _ = traced(module, torch.ones(600))
    guard = Guard(guard.reads)
    writes = WeightWrites(list(module.parameters()))
    memory, alive = weakref.ref(module[0].weight.untyped_storage()), weakref.ref(module)
    assert guard.difference(module) is None and not writes.any_since_start()
    module.half()
    assert memory() is None
    del module
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "change", [name for name in WEIGHT_CHANGES if name not in ("assigned to .data", "a new parameter")]
)
def test_a_write_into_a_small_weight_is_seen(change):
    module = changing_nets.Options()
    writes = WeightWrites([*module.parameters(), *module.buffers()])
    assert module.table.weight.data.sum() != 0 and not writes.any_since_start()
    WEIGHT_CHANGES[change](module)
    assert writes.any_since_start()


def write_at(address):
    return lambda: setattr(ctypes.c_float.from_address(address + 400), "value", 7)


# Each is called before or after the watch starts, and gives a function that writes one value.
WAYS_TO_WRITE = {
    "data": lambda weight: lambda alias=weight.data: alias[5].__setitem__(7, 3.0),
    "numpy": lambda weight: functools.partial(weight.detach().numpy()[5].put, 7, 3.0),
    "dlpack": lambda weight: functools.partial(torch.from_dlpack(weight.detach())[5].fill_, 3.0),
    "numpy's dlpack": lambda weight: functools.partial(np.from_dlpack(weight.detach())[5].put, 7, 3.0),
    "pointer": lambda weight: write_at(weight.data_ptr()),
    "storage's pointer": lambda weight: write_at(weight.untyped_storage().data_ptr() + 4 * weight.storage_offset()),
}


@pytest.mark.parametrize("way", WAYS_TO_WRITE)
@pytest.mark.parametrize("is_earlier", [True, False])
@pytest.mark.parametrize("memory", ["own", "inference", "file", "numpy", "shared"])
def test_a_write_into_a_large_weight_is_seen(way, is_earlier, memory, tmp_path):
    with torch.inference_mode(memory == "inference"):
        weight = torch.randn(1100, 1100)
        if memory == "file":
            save_file({"weight": weight}, tmp_path / "weights")
            weight = load_file(tmp_path / "weights")["weight"]
        weight = torch.from_numpy(weight.numpy().copy()) if memory == "numpy" else weight
        weight = weight.share_memory_() if memory == "shared" else weight
        write = WAYS_TO_WRITE[way](weight) if is_earlier else None
        writes = WeightWrites([weight])
        assert F.linear(torch.ones(1100), weight).any() and not writes.any_since_start()
        (write or WAYS_TO_WRITE[way](weight))()
        assert writes.any_since_start()


def test_a_write_through_an_array_that_numpy_has_mapped_is_seen(tmp_path):
    np.save(tmp_path / "weight.npy", np.ones((600, 600), "float32"))
    array = np.load(tmp_path / "weight.npy", mmap_mode="c")
    weight = torch.from_numpy(array)
    writes = WeightWrites([weight])
    array[5, 7] = 3
    assert writes.any_since_start() and weight[5, 7] == 3


def test_a_second_watch_does_not_hide_a_write_from_the_first():
    weight = torch.randn(600, 600)
    first = WeightWrites([weight])
    WeightWrites([weight])
    assert not first.any_since_start()
    weight.data[3, 3] = 1
    WeightWrites([weight])
    assert first.any_since_start()


@pytest.mark.parametrize("way", WAYS_TO_WRITE)
def test_a_kernel_that_takes_write_access_only_to_read_counts_as_a_write_once(way):
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(256, 256, 8), dim=2)
    weights, signal = list(layer.parameters()), torch.ones(256, 8)

    def call():
        # As weight_norm's kernel does by itself before torch 2.14.
        torch._C.TensorBase.data_ptr(layer.parametrizations.weight.original1)
        return layer(signal).any()

    first = WeightWrites(weights)
    assert call() and first.any_since_start()
    second = WeightWrites(weights, first)
    for _ in range(2):
        assert call() and not second.any_since_start()
    write = WAYS_TO_WRITE[way](layer.parametrizations.weight.original1)
    # An array that is made now must not hide its later write.
    second.any_since_start()
    write()
    assert second.any_since_start()


def test_a_call_is_the_same_by_position_and_by_keyword():
    def forward(batch, extra=None, *, flag=False, **more): ...

    parameters, ids = Parameters(forward), torch.ones(2)
    batch = {"tokens": (ids, None), "owner": "private words"}
    by_position, by_keyword = (
        parameters.flatten([batch, None], {"flag": True}),
        parameters.flatten([], {"flag": True, "batch": batch}),
    )
    assert by_position.digest == by_keyword.digest != parameters.flatten([batch], {"flag": False}).digest
    assert list(by_keyword.tensors) == ["batch.tokens.0"]
    assert parameters.flatten([batch], {"cache": object()}).opaque == "an object of the type object"
    (replaced,), _ = parameters.replace_tensors([batch], {}, {"batch.tokens.0": 5})
    assert replaced == {"tokens": (5, None), "owner": "private words"} and batch["tokens"][0] is ids


def test_one_tensor_in_two_places_is_another_signature_and_stays_one():
    parameters, first, second = Parameters(lambda query, key: None), torch.ones(2), torch.zeros(2)
    same = parameters.flatten([first, first], {})
    assert same.digest == parameters.flatten([], {"key": second, "query": second}).digest
    assert same.digest != parameters.flatten([first, second], {}).digest
    (query, key), _ = parameters.replace_tensors([first, first], {}, dict.fromkeys(same.tensors, second))
    assert query is key is second
