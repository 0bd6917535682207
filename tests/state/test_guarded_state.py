"""After any state that a host function reads has changed, the next call gives the new answer."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import operator
import os
import sys
import threading
import types

import numpy
import pytest
import torch
import triton

import torch_triton_ffi as tff

from helpers import assert_identical, natively, randn

SCALE = 2
THIS_MODULE = sys.modules[__name__]
CASES = []


def case(make):
    """`make(patch)` returns a function that reads some state, and one that changes that state."""
    CASES.append(make)
    return make


def setting(owner, name, value=3):
    return lambda: setattr(owner, name, value)


def putting(container, key, value=3):
    return lambda: container.__setitem__(key, value)


@dataclasses.dataclass
class Config:
    scale: int = 2


class Slotted:
    __slots__ = ("scale",)


class Mode(enum.Enum):
    FAST = 1


@case
def a_global(patch):
    return lambda: SCALE, lambda: patch.setattr(THIS_MODULE, "SCALE", 3)


@case
def a_global_by_name(patch):
    return lambda: globals()["SCA" + "LE"], lambda: patch.setattr(THIS_MODULE, "SCALE", 3)


@case
def a_global_in_eval(patch):
    return lambda: eval("SCALE"), lambda: patch.setattr(THIS_MODULE, "SCALE", 3)


@case
def a_global_that_hides_a_builtin(patch):
    return lambda: min(2, 3), lambda: patch.setattr(THIS_MODULE, "min", max, raising=False)


@case
def a_global_after_many_names(patch):
    """The instruction that loads it needs an EXTENDED_ARG."""
    namespace = {f"zero{i}": 0 for i in range(300)} | {"last": 2}
    return eval(f"lambda: {' + '.join(namespace)}", namespace), putting(namespace, "last")


@case
def a_closure_cell(patch):
    scale = 2

    def change():
        nonlocal scale
        scale = 3

    return lambda: scale, change


@case
def an_attribute_of_a_module(patch):
    module = types.ModuleType("settings")
    module.scale = 2
    return lambda: module.scale, setting(module, "scale")


@case
def a_name_imported_inside(patch):
    patch.setitem(sys.modules, "some_settings", module := types.ModuleType("some_settings"))
    module.scale = 2

    def read():
        from some_settings import scale

        return scale

    return read, setting(module, "scale")


@case
def an_attribute_of_an_object(patch):
    config = Config()
    return lambda: config.scale, setting(config, "scale")


@case
def an_attribute_set_by_specialised_code(patch):
    config = Config()

    def assign(target, value):
        target.scale = value

    def change():
        for _ in range(200):
            assign(Config(), 0)
        assign(config, 3)

    return lambda: config.scale, change


@case
def an_attribute_by_a_computed_name(patch):
    config, name = Config(), "".join(["sca", "le"])
    return lambda: getattr(config, name), setting(config, "scale")


@case
def an_attribute_that_was_missing(patch):
    config = Config()
    return lambda: getattr(config, "extra", 2), setting(config, "extra")


@case
def an_attribute_that_is_deleted(patch):
    config = types.SimpleNamespace(extra=1)
    return lambda: 2 if hasattr(config, "extra") else 3, lambda: delattr(config, "extra")


@case
def a_replaced_instance_dict(patch):
    config = Config()
    return lambda: config.scale, setting(config, "__dict__", {"scale": 3})


@case
def a_slot(patch):
    holder = Slotted()
    holder.scale = 2
    return lambda: holder.scale, setting(holder, "scale")


@case
def an_attribute_of_a_class(patch):
    cls = type("Settings", (), {"scale": 2})
    return lambda: cls.scale, setting(cls, "scale")


@case
def an_inherited_attribute(patch):
    base = type("Base", (), {"scale": 2})
    instance = type("Derived", (base,), {})()
    return lambda: instance.scale, setting(base, "scale")


@case
def a_class_attribute_that_gets_hidden(patch):
    instance = type("Settings", (), {"scale": 2})()
    return lambda: instance.scale, setting(instance, "scale")


@case
def a_replaced_class(patch):
    instance, other = type("One", (), {"scale": 2})(), type("Other", (), {"scale": 3})
    return lambda: instance.scale, setting(instance, "__class__", other)


@case
def a_property(patch):
    class Holder:
        scale = property(lambda self: self.hidden)

    (holder := Holder()).hidden = 2
    return lambda: holder.scale, setting(holder, "hidden")


@case
def a_method_behind_super(patch):
    class Base:
        def scale(self):
            return 2

    class Derived(Base):
        def scale(self):
            return super().scale()

    return Derived().scale, setting(Base, "scale", lambda self: 3)


@case
def a_special_method(patch):
    class Table:
        def __getitem__(self, key):
            return 2

    table = Table()
    return lambda: table[0], setting(Table, "__getitem__", lambda self, key: 3)


@case
def an_object_from_a_cache(patch):
    get_config = functools.cache(Config)
    return lambda: get_config().scale, lambda: setattr(get_config(), "scale", 3)


@case
def a_copied_object(patch):
    config = Config()
    return lambda: copy.copy(config).scale, setting(config, "scale")


@case
def a_dataclass_taken_apart(patch):
    outer = dataclasses.make_dataclass("Outer", ["inner"])(Config())
    return lambda: dataclasses.asdict(outer)["inner"]["scale"], setting(outer.inner, "scale")


@case
def the_vars_of_an_object(patch):
    options = argparse.Namespace(scale=2)
    return lambda: vars(options)["scale"], setting(options, "scale")


@case
def a_class_pattern(patch):
    config = Config()

    def read():
        match config:
            case Config(scale=2):
                return 2
        return 3

    return read, setting(config, "scale")


def dict_case(name, read, cls=dict, key="scale"):
    def make(patch):
        table = cls({key: 2})
        return functools.partial(read, table), putting(table, key)

    make.__name__ = name
    case(make)


dict_case("an_item", lambda table: table["scale"])
dict_case("an_item_by_get", lambda table: table.get("scale", 0))
dict_case("an_item_by_setdefault", lambda table: table.setdefault("scale", 0))
dict_case("an_item_of_an_enum", lambda table: table[Mode.FAST], key=Mode.FAST)
dict_case("an_item_of_a_tuple", lambda table: table[1, torch.half], key=(1, torch.half))
dict_case("the_values", lambda table: sum(table.values()))
dict_case("the_keywords", lambda table: (lambda scale: scale)(**table))
dict_case("a_merged_dict", lambda table: ({"other": 1} | table)["scale"])
dict_case("a_formatted_dict", lambda table: int(f"{table}"[-2]))
dict_case("a_proxied_dict", lambda table: types.MappingProxyType(table)["scale"])
dict_case("an_ordered_dict", lambda table: table["scale"], collections.OrderedDict)
dict_case("a_user_dict", lambda table: table["scale"], collections.UserDict)
dict_case("a_chain_map", lambda table: table["scale"], collections.ChainMap)


class ByAttribute(dict):
    __getattr__ = dict.get


class Copied(dict):
    def __init__(self, other):
        super().__init__(other)


dict_case("an_item_as_an_attribute", lambda table: table.scale, ByAttribute)
dict_case("a_dict_in_a_constructor", lambda table: Copied(table)["scale"])
dict_case("a_method_as_a_value", lambda table: max(map(table.get, ["scale"])))
dict_case("a_method_in_a_partial", lambda table: functools.partial(table.get, "scale")())


def list_case(name, read):
    def make(patch):
        items = [2]
        return functools.partial(read, items), putting(items, 0)

    make.__name__ = name
    case(make)


list_case("a_list_item", lambda items: items[-1])
list_case("a_slice", lambda items: items[:1][0])
list_case("a_loop", lambda items: sum(item for item in items))
list_case("a_builtin_of_a_list", lambda items: max(items))
list_case("a_nested_list", lambda items: sum([items], [])[0])  # noqa: RUF017
list_case("starred_arguments", lambda items: abs(*items))
list_case("a_compared_list", lambda items: 2 if items == [2] else 3)
list_case("a_searched_list", lambda items: 2 if 2 in items else 3)


@case
def a_property_in_c(patch):
    cls = type("Holder", (Config,), {"shown": property(operator.attrgetter("scale"))})
    holder = cls()
    return lambda: holder.shown, setting(holder, "scale")


@case
def an_attribute_of_a_metaclass(patch):
    cls = type("Meta", (type,), {"scale": 2})("Settings", (), {})
    return lambda: cls.scale, setting(type(cls), "scale")


@case
def a_new_attribute_of_a_copied_object(patch):
    config = Config()
    return lambda: getattr(copy.copy(config), "extra", 2), setting(config, "extra")


@case
def a_deep_copy(patch):
    outer = types.SimpleNamespace(inner=types.SimpleNamespace(scale=2))
    return lambda: copy.deepcopy(outer).inner.scale, setting(outer.inner, "scale")


@case
def a_test_of_a_replaced_class(patch):
    instance, other = type("One", (), {})(), type("Other", (), {})
    return lambda: 3 if isinstance(instance, other) else 2, setting(instance, "__class__", other)


@case
def a_module_that_is_imported_anew(patch):
    def install(scale):
        patch.setitem(sys.modules, "other_settings", types.SimpleNamespace(scale=scale))

    def read():
        import other_settings

        return other_settings.scale

    install(2)
    return read, lambda: install(3)


@case
def the_last_rate_of_a_scheduler(patch):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step + 2)
    return lambda: scheduler.get_last_lr()[0], lambda: (optimizer.step(), scheduler.step())


@case
def the_process_group(patch):
    def change():
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        patch.callback(torch.distributed.destroy_process_group)

    return lambda: 3 if torch.distributed.is_initialized() else 2, change


@case
def a_new_key(patch):
    table = {}
    return lambda: 3 if "extra" in table else 2, putting(table, "extra")


@case
def a_removed_key(patch):
    table = {"extra": 1}
    return lambda: 2 if "extra" in table else 3, table.clear


@case
def the_order_of_an_ordered_dict(patch):
    table = collections.OrderedDict({2: None, 3: None})
    return lambda: next(iter(table)), lambda: table.move_to_end(2)


@case
def a_length(patch):
    items = [0, 0]
    return lambda: len(items), lambda: items.append(0)


@case
def a_truth_value(patch):
    items = collections.deque()
    return lambda: 3 if items else 2, lambda: items.append(0)


@case
def a_set(patch):
    flags = set()
    return lambda: 3 if "fast" in flags else 2, lambda: flags.add("fast")


@case
def a_default(patch):
    def read(scale=2):
        return scale

    return read, setting(read, "__defaults__", (3,))


@case
def a_keyword_default(patch):
    def read(*, scale=2):
        return scale

    return read, putting(read.__kwdefaults__, "scale")


@case
def code_replaced_in_place(patch):
    """IPython's autoreload does this."""

    def read():
        return 2

    return read, setting(read, "__code__", (lambda: 3).__code__)


@case
def code_behind_a_decorator(patch):
    def read():
        return 2

    return torch.no_grad()(read), setting(read, "__code__", (lambda: 3).__code__)


@case
def an_environment_variable(patch):
    patch.setenv("SOME_SCALE", "2")
    return lambda: int(os.environ["SOME_SCALE"]), lambda: patch.setenv("SOME_SCALE", "3")


@case
def a_new_environment_variable(patch):
    return lambda: int(os.getenv("SOME_SCALE", "2")), lambda: patch.setenv("SOME_SCALE", "3")


@case
def a_backend_flag(patch):
    cudnn = torch.backends.cudnn
    return lambda: 3 if cudnn.benchmark else 2, lambda: patch.setattr(cudnn, "benchmark", True)


@case
def a_backend_flag_of_matmuls(patch):
    name, matmul = "allow_bf16_reduced_precision_reduction", torch.backends.cuda.matmul
    patch.callback(setattr, matmul, name, True)
    return lambda: 2 if getattr(matmul, name) else 3, setting(matmul, name, False)


@case
def a_knob_of_tritons(patch):
    def read():
        return 3 if triton.knobs.autotuning.print else 2

    return read, lambda: patch.setenv("TRITON_PRINT_AUTOTUNING", "1")


@case
def a_thread_local(patch):
    (local := threading.local()).scale = 2
    return lambda: local.scale, setting(local, "scale")


@case
def a_context_variable(patch):
    variable = contextvars.ContextVar("scale")
    return lambda: variable.get(2), lambda: variable.set(3)


@case
def the_dtype_of_a_weight(patch):
    layer = torch.nn.Linear(1, 1)
    return lambda: 2 if layer.weight.dtype == torch.float32 else 3, layer.half


@case
def a_small_array(patch):
    table = numpy.array([2])
    return lambda: int(table[0]), putting(table, 0)


@case
def the_mode_of_a_module(patch):
    module = torch.nn.Identity()
    return lambda: 2 if module.training else 3, module.eval


@case
def a_new_hook(patch):
    module = torch.nn.Sequential(torch.nn.Identity())
    return lambda: module(2), lambda: module[0].register_forward_hook(lambda *args: 3)


@case
def a_new_layer(patch):
    class Three(torch.nn.Module):
        def forward(self, x):
            return 3

    module = torch.nn.Sequential(torch.nn.Identity())
    return lambda: module(2), lambda: module.append(Three())


@case
def a_generator(patch):
    config = Config()

    def scales():
        yield 0
        yield config.scale

    return lambda: sum(scales()), setting(config, "scale")


@case
def an_error_handler(patch):
    config = Config()

    def read():
        try:
            return 1 // 0
        except ZeroDivisionError:
            return config.scale

    return read, setting(config, "scale")


@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_the_next_call_gives_the_new_answer_and_the_one_after_is_native(make, monkeypatch, request):
    monkeypatch.callback = lambda *call: request.addfinalizer(functools.partial(*call))
    read, change = make(monkeypatch)
    fast, x = tff.launcher(lambda x: x * read(), strict=True), randn(4)
    for scale in (2, 3):
        assert_identical(fast(x), x * scale)
        with natively(fast):
            for _ in range(2):  # The second call can go by the signals alone.
                assert_identical(fast(x), x * scale)
        if scale == 2:
            change()
