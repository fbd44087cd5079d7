import weakref

import torch
from torch import nn

from runner.building.recording.recording import KeptModules


def keep(modules, module):
    kept = modules.of(module)
    kept.signature_hash(module)
    modules.keep_outermost(kept, module)
    return kept


def test_a_deleted_module_is_freed_and_can_be_made_again():
    module, rows = nn.Sequential(nn.Linear(4, 4)), torch.ones(4)
    expected, reference = module(rows), weakref.ref(module)
    kept = keep(KeptModules(), module)
    del module
    assert reference() is None and torch.equal(kept.module()(rows), expected)


def test_a_new_module_replaces_only_the_deleted_ones_that_are_alike():
    modules, alive = KeptModules(), nn.Linear(4, 4)
    kept = [keep(modules, alive), *(keep(modules, nn.Linear(4, size)) for size in (4, 9, 4))]
    del alive
    assert [one.is_gone for one in kept] == [False, True, False, False]


def test_large_deleted_modules_make_room_for_new_weights():
    modules, alive = KeptModules(), nn.Linear(2**15, 2**15, device="meta")
    kept = [keep(modules, alive), keep(modules, nn.Linear(4, 4))]
    kept.insert(1, keep(modules, nn.Linear(2**15, 2**14 + 1, device="meta")))
    assert not any(one.is_gone for one in kept)
    modules.make_room()
    assert [one.is_gone for one in kept] == [False, True, False]


def test_a_large_deleted_module_whose_part_refers_back_to_it_makes_room_too():
    modules, module = KeptModules(), nn.Linear(2**15, 2**15, device="meta")
    module.itself = [module]
    kept = keep(modules, module)
    del module
    modules.make_room()
    assert kept.is_gone
