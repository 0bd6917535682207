"""Generated functions that read Python's state, called while that state changes at random."""

import os
import random
import textwrap

import pytest
import torch

import torch_triton_ffi as tff

from helpers import DEVICE, assert_identical, define, natively, undecorated
from sample_kernels import affine

SEEDS = range(int(os.environ.get("TFF_TEST_SEEDS", "12")))

PRELUDE = """
import collections, dataclasses, os, threading, torch, types

class Base:
    inherited = 1
class Derived(Base):
    @property
    def computed(self):
        return self.own + 1
class Slotted:
    __slots__ = ("slot",)
@dataclasses.dataclass
class Record:
    field: int = 1

def make_cell():
    value = 1
    def assign(new):
        nonlocal value
        value = new
    return (lambda: value), assign

def helper(default=1):
    return default

number, flag, unrelated = 1, True, 0
instance, slotted, record, local = Derived(), Slotted(), Record(), threading.local()
instance.own = slotted.slot = local.value = 1
module, layer = types.ModuleType("settings"), torch.nn.Identity()
module.value = 1
table, items, members = {"a": 1, "nested": {"b": [1]}}, [1, 1], set()
queue = collections.deque([1])
read_cell, assign_cell = make_cell()
"""
# Each expression that reads a number, with the statements that may change it to `v`.
PLACES = {
    "number": ["number = v"],
    "(3 if flag else 4)": ["flag = not flag"],
    "read_cell()": ["assign_cell(v)", "read_cell, assign_cell = make_cell()"],
    "instance.inherited": [
        *("Base.inherited = v", "Derived.inherited = v", "instance.inherited = v"),
        "vars(instance).pop('inherited', None)",
    ],
    "instance.computed": ["instance.own = v", "instance.__dict__ = {'own': v}"],
    "getattr(instance, 'extra', 5)": ["instance.extra = v", "vars(instance).pop('extra', None)"],
    "slotted.slot": ["slotted.slot = v"],
    "dataclasses.replace(record).field": ["record.field = v", "record = Record(v)"],
    "module.value": ["module.value = v"],
    "local.value": ["local.value = v"],
    "(1 if layer.training else 2)": ["layer.train(not layer.training)"],
    "table['a']": ["table['a'] = v", "table = table | {'a': v}"],
    "table.get('c', 2)": ["table['c'] = v", "table.pop('c', None)"],
    "table['nested']['b'][0]": ["table['nested']['b'][0] = v", "table['nested'] = {'b': [v]}"],
    "len(table)": ["table[v] = v"],
    "items[-1]": ["items[-1] = v", "items.append(v)"],
    "sum(items)": ["items[0] = v", "items.reverse()"],
    "max(item for item in queue)": ["queue.append(v)", "queue[0] = v"],
    "(2 if 3 in members else 1)": ["members ^= {3}"],
    "helper()": ["helper.__defaults__ = (v,)", "helper = eval(f'lambda default={v}: default + 1')"],
    "int(os.environ.get('TFF_TEST_NUMBER', '1'))": ["os.environ['TFF_TEST_NUMBER'] = str(int(v))"],
}
FORMS = ["{} + {}", "{} * {}", "{} - {} // 2", "max({}, {})", "({} if {} > 2 else 7)"]
FUNCTIONS = """
def plain(x: torch.Tensor) -> torch.Tensor:
    return affine(x, float({forward}))

class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: torch.Tensor) -> torch.Tensor:
        ctx.kept = {kept}
        return plain(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.kept + {backward})
"""


@pytest.mark.filterwarnings("ignore::torch_triton_ffi.FallbackWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_calls_agree_with_python_while_state_changes(seed, monkeypatch):
    choices, used = random.Random(seed), []
    monkeypatch.setenv("TFF_TEST_NUMBER", "1")

    def expression():
        used.extend(pair := choices.sample(sorted(PLACES), 2))
        return choices.choice(FORMS).format(*pair)

    parts = {name: expression() for name in ("forward", "kept", "backward")}
    source = textwrap.dedent(PRELUDE + FUNCTIONS.format(**parts).replace("float(", "1.0 * ("))
    program = {"affine": affine, "__name__": __name__}
    exec(compile(source, "generated_state.py", "exec"), program)
    wrap = choices.choice([define, tff.launcher])
    cls = program["Differentiable"]
    plain, differentiable = wrap(program["plain"]), wrap(cls)

    def change():
        place = choices.choice(used if choices.random() < 0.8 else sorted(PLACES))
        statement = choices.choice([*PLACES[place], "unrelated = v"])
        exec(statement, program, program.update(v=choices.choice([1, 2, 3, 4, 500, 2.5])))

    def compare(may_change):
        x = torch.arange(1.0, choices.choice([4, 9]), device=DEVICE)
        assert_identical(plain(x), undecorated(program["plain"], x))
        x.requires_grad_()
        ours, pythons = differentiable(x), undecorated(cls.apply, x)
        assert_identical(ours, pythons)
        if may_change and choices.random() < 0.3:
            change()
        assert_identical(*(torch.autograd.grad(out, x, x.detach()) for out in (ours, pythons)))

    for _ in range(40):
        if choices.random() < 0.6:
            change()
        compare(may_change=True)
    for _ in range(80):  # That is enough for a function that has given up to be traced again.
        compare(may_change=False)
    with natively(plain, differentiable):
        compare(may_change=False)
