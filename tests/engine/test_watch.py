"""The quick comparisons of words must notice all that asking each dict and tensor would."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

from hfquant.engine import watch


@pytest.mark.parametrize(
    "move",
    [
        lambda x: setattr(x, "data", x.detach().clone()),
        lambda x: setattr(x, "data", x.detach()[1:]),
        lambda x: x.set_(torch.ones(9)),
        lambda x: x.share_memory_(),
        lambda x: x.untyped_storage().resize_(1 << 20),
        lambda x: torch.utils.swap_tensors(x, nn.Parameter(torch.ones(9), requires_grad=False)),
    ],
)
def test_a_tensor_that_moves_is_noticed_and_an_edited_one_is_not(move):
    tensors = [nn.Parameter(torch.zeros(9), requires_grad=False) for _ in range(40)]
    addresses = watch.AddressWatch(tensors)
    tensors[33].add_(1)
    assert addresses.links.holds() and addresses.holds()
    move(tensors[33])
    assert not addresses.holds()


class Owner:
    shared = 0

    def assign(self, value):
        self.own = value


@pytest.mark.parametrize("has_versions", [True, False])
def test_any_change_to_a_dict_is_noticed_until_it_is_undone(has_versions, monkeypatch):
    if not has_versions:
        monkeypatch.setattr(watch, "DICT_VERSION", None)
    owner, hooks = Owner(), OrderedDict()
    state = vars(owner)
    for _ in range(100):  # until the interpreter specializes the assignment
        owner.assign(0)
    tables = watch.DictWatch([vars(Owner), state, hooks])
    for change, undo in (
        (lambda: owner.assign(1), lambda: owner.assign(0)),
        (lambda: setattr(Owner, "shared", 1), lambda: setattr(Owner, "shared", 0)),
        (lambda: hooks.update(a=1), hooks.clear),
    ):
        change()
        assert not tables.holds() and not tables.holds() and len(list(tables.changes())) == 1
        undo()
        assert tables.holds()
