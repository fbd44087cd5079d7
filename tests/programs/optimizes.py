"""Trains with each optimizer twice: as a script does, and with torch's plain loop, which `exec` must leave alone.

Something new happens before step 3. For each case it prints the faster kernels that ran in the last step.
"""

import copy
import json
import pickle
import warnings

import torch
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode

LATE = 3
STEPS = 6
OPTIMIZERS = [
    (optim.AdamW, {"amsgrad": True, "maximize": True}),
    (optim.Adam, {"weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.5, "dampening": 0.2, "maximize": True}),
    (optim.SGD, {}),
    (optim.Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1, "maximize": True}),
    (optim.RMSprop, {"momentum": 0.9, "centered": True, "weight_decay": 0.1}),
    *((kind, {"weight_decay": 0.1}) for kind in (optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam)),
    (optim.Rprop, {}),
]


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.forms = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.forms |= {form for form in ("fused", "foreach") if form in str(operator)}
        return operator(*args, **(kwargs or {}))


def nothing(optimizer, weights):
    return


def other_strides(optimizer, weights):
    weights[0].grad = weights[0].grad.T.contiguous().T
    weights[1].grad = weights[1].grad.contiguous()


def expanded_gradient(optimizer, weights):
    weights[0].grad = weights[0].grad[:1].expand_as(weights[0])


def new_layout(optimizer, weights):
    weights[0].data = weights[0].data.T.contiguous().T


def gaps(optimizer, weights):
    def spread(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    weights[0].data = spread(weights[0].data)
    weights[0].grad = spread(weights[0].grad)
    state = optimizer.state[weights[0]]
    state.update({name: spread(value) for name, value in state.items() if value.dim()})


def unfreeze(optimizer, weights):
    weights[2].grad = torch.ones_like(weights[2])


def lose_gradient(optimizer, weights):
    weights[0].grad = None


def sparse_gradient(optimizer, weights):
    weights[0].grad = weights[0].grad.relu().to_sparse()


def add_other_types(optimizer, weights):
    if len(optimizer.param_groups) == 1:
        weights += [nn.Parameter(torch.randn(40, dtype=kind)) for kind in (torch.cfloat, torch.bfloat16, torch.double)]
        optimizer.add_param_group({"params": weights[3:], "lr": 0.1})


def tie(optimizer, weights):
    optimizer.param_groups[0]["params"].append(weights[0])


def tensor_rate(optimizer, weights):
    optimizer.param_groups[0]["lr"] = torch.tensor(0.03)


def no_momentum(optimizer, weights):
    optimizer.param_groups[0].update(momentum=0, betas=(0.0, 0.5))


def resume(optimizer, weights):
    saved = copy.deepcopy(optimizer.state_dict())
    for state in saved["state"].values():
        state.update({name: value.contiguous() for name, value in state.items()})
    optimizer.load_state_dict(saved)
    pickle.dumps(optimizer)


def resume_other_size(optimizer, weights):
    state = optimizer.state[weights[0]]
    state.update({name: value[:2].clone() for name, value in state.items() if value.dim()})


def overflow(optimizer, weights):
    weights[0].grad[0, 0] = torch.inf


EVENTS = [nothing, other_strides, expanded_gradient, new_layout, gaps, unfreeze, lose_gradient, sparse_gradient]
EVENTS += [add_other_types, tie, tensor_rate, no_momentum, resume, resume_other_size, overflow]


def train(kind, settings, event):
    torch.manual_seed(0)
    weights = [nn.Parameter(torch.randn(5, 7)), nn.Parameter(torch.randn(7, 5).T), nn.Parameter(torch.randn(3))]
    optimizer = kind(weights, lr=0.01, **settings)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    kernels = Kernels()
    for step in range(STEPS):

        def closure(step=step):
            for weight in weights[:2] + weights[3:]:
                weight.grad = torch.randn_like(weight)
            if step >= LATE:
                event(optimizer, weights)

        try:
            if step < STEPS - 1:
                optimizer.step(closure)
            else:
                with kernels:
                    optimizer.step(closure)
        except RuntimeError as error:
            return {"error": str(error)}, set()
        scheduler.step()
    groups = [{**group, "foreach": None, "fused": None} for group in optimizer.state_dict()["param_groups"]]
    assert all(group.get("fused") == settings.get("fused") for group in optimizer.param_groups)
    assert all(group["foreach"] == settings.get("foreach") for group in optimizer.param_groups)
    tensors = [weights, [weight.grad for weight in weights], optimizer.state_dict()["state"]]
    return {"tensors": tensors, "groups": str(groups)}, kernels.forms


def with_scaler(**settings):
    weight = nn.Parameter(torch.ones(4))
    optimizer = optim.AdamW([weight], **settings)
    scaler = torch.amp.GradScaler("cpu")
    for factor in (1.0, torch.inf, 2.0):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    return weight, weight.grad, optimizer.state[weight]


def notices_an_early_step():
    weight = nn.Parameter(torch.ones(4))
    loss = weight.square().sum()
    loss.backward(retain_graph=True)
    optim.AdamW([weight]).step()
    try:
        loss.backward()
    except RuntimeError as error:
        return "modified by an inplace operation" in str(error)
    return False


warnings.simplefilter("ignore")
forms = {}
for kind, settings in OPTIMIZERS:
    plain_loop = {"foreach": False, **({"fused": False} if "fused" in kind([torch.ones(1)]).defaults else {})}
    for event in EVENTS:
        expected, expected_forms = train(kind, {**settings, **plain_loop}, event)
        actual, actual_forms = train(kind, settings, event)
        case = f"{kind.__name__} {event.__name__}"
        assert not expected_forms, case
        torch.testing.assert_close(actual.pop("tensors", 0), expected.pop("tensors", 0), equal_nan=True, msg=case)
        assert actual == expected, case
        forms[case] = max(actual_forms, default="plain")
torch.testing.assert_close(with_scaler(), with_scaler(fused=False))
assert notices_an_early_step()
print(json.dumps(forms))
