"""An error in a step reaches the user's `except`, `finally` or `__exit__`, as it does in Python."""

import contextlib
import threading

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler.errors import CompilationError

import torch_triton_ffi as tff

from helpers import DEVICE, assert_identical, falls_back, natively, randn, warm_call
from sample_kernels import affine

# On a GPU, a bad index is a device-side assert, so these tests keep to the CPU.
GOOD, BAD = torch.tensor([0, 1]), torch.tensor([0, 9])


@triton.jit(do_not_specialize=["count"])
def narrow_kernel(x, out, count, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 8)
    lanes = tl.arange(0, BLOCK)
    tl.store(out + lanes, -tl.load(x + lanes, mask=lanes < count), mask=lanes < count)


def test_a_kernel_that_fails_to_compile_for_a_new_size_takes_the_except_branch():
    @tff.launcher
    def negate(x):
        out, count = torch.empty_like(x), x.numel()
        try:
            narrow_kernel[(1,)](x, out, count, BLOCK=triton.next_power_of_2(count))
        except CompilationError:
            return -x
        return out

    with falls_back(negate, "inside a `try`"):
        for x in (randn(5), randn(7), randn(20)):
            assert_identical(negate(x), -x)


@contextlib.contextmanager
def raised_by_one(x):
    x.add_(1)
    try:
        yield
    finally:
        x.sub_(1)


@contextlib.contextmanager
def as_key_error(x):
    try:
        yield
    except IndexError as error:
        raise KeyError from error


@contextlib.contextmanager
def marked_unless_finished(x):
    finished = False
    try:
        yield
        finished = True
    finally:
        if not finished:
            x.fill_(7)


class Manager:
    def __init__(self, x):
        self.x = x

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.x = None


class Swallows(Manager):
    def __exit__(self, *error):
        return True


class MarksOnError(Manager):
    def __exit__(self, kind, error, traceback):
        if kind is not None:
            self.x.fill_(7)


class SwallowsAfterItsBase(Manager):
    def __exit__(self, kind, error, traceback):
        super().__exit__(kind, error, traceback)
        return kind is IndexError


class SwallowsIfAsked(Manager):
    def __exit__(self, *error):
        return self.x is not None or False


class Closes(Manager):
    def close(self, *error):
        return True

    __exit__ = close


class Doubles(Manager):
    def __exit__(self, *error):
        self.x.mul_(2)


class Delegates:
    def __init__(self, inner):
        self.inner = inner

    def __enter__(self):
        return self.inner.__enter__()

    def __exit__(self, *error):
        return self.inner.__exit__(*error)


def with_stack(manager):
    stack = contextlib.ExitStack()
    stack.enter_context(manager)
    return stack


def inside(make_manager):
    def host(x, index):
        with make_manager(x):
            x.add_(x.index_select(0, index).sum())

    return host


def restores(x, index):
    x.add_(1)
    try:
        x.index_select(0, index)
    finally:
        x.sub_(1)


def catches_in_a_caller(x, index):
    try:
        with torch.no_grad():
            [inside(Manager)(x, index) for _ in range(2)]
    except IndexError:
        x.fill_(7)


def decorated(x, index):
    as_key_error(x)(inside(Manager))(x, index)


def rolls_back(x, index):
    with contextlib.ExitStack() as stack:
        stack.callback(x.fill_, 7)
        x.index_select(0, index)
        stack.pop_all()


def in_a_loop(x, index):
    for _ in raised_by_one.__wrapped__(x):
        x.index_select(0, index)


@contextlib.contextmanager
def delegating_generator(x):
    yield from as_key_error.__wrapped__(x)


HANDLING = {
    "pop_all": rolls_back,
    "generator in a loop": in_a_loop,
    "yield from": inside(delegating_generator),
    "finally": restores,
    "except in a caller": catches_in_a_caller,
    "decorator": decorated,
    "suppress": inside(lambda x: contextlib.suppress(IndexError)),
    "suppress in a stack": inside(lambda x: with_stack(contextlib.suppress(IndexError))),
    "delegated": inside(lambda x: Delegates(Swallows(x))),
    **{
        manager.__name__: inside(manager)
        for manager in (raised_by_one, as_key_error, marked_unless_finished)
    },
    **{manager.__name__: inside(manager) for manager in (Swallows, MarksOnError, Doubles)},
    **{cls.__name__: inside(cls) for cls in (SwallowsAfterItsBase, SwallowsIfAsked, Closes)},
}


def outcome(function, index):
    x = torch.ones(4)
    try:
        function(x, index)
    except (IndexError, KeyError) as error:
        return type(error), x.tolist()
    return None, x.tolist()


@pytest.mark.parametrize("name", HANDLING)
def test_a_handler_runs_after_calls_that_did_not_raise(name):
    launcher = tff.launcher(host := HANDLING[name])
    with falls_back(launcher, "`(try|with)`"):
        for index in (GOOD, GOOD, BAD, GOOD):
            assert outcome(launcher, index) == outcome(host, index)


@contextlib.contextmanager
def without_gradients(x):
    was_enabled = torch.is_grad_enabled()
    torch.set_grad_enabled(False)
    try:
        yield
    finally:
        if was_enabled:
            torch.set_grad_enabled(True)


PASSING_ERRORS_ON = {
    "no_grad": lambda x: torch.no_grad(),
    "autocast": lambda x: torch.autocast("cpu", enabled=False),
    "lock": lambda x: threading.Lock(),
    "nullcontext": contextlib.nullcontext,
    "generator": without_gradients,
    "class": Manager,
    "delegated": lambda x: Delegates(torch.no_grad()),
    "stack": lambda x: with_stack(torch.no_grad()),
}


@pytest.mark.parametrize("name", PASSING_ERRORS_ON)
def test_a_with_block_that_passes_errors_on_stays_native(name):
    launcher = tff.launcher(host := inside(PASSING_ERRORS_ON[name]))
    outcome(launcher, GOOD)
    with natively(launcher):
        for index in (GOOD, BAD):
            assert outcome(launcher, index) == outcome(host, index)


def test_handlers_around_arithmetic_alone_stay_native():
    @tff.launcher
    def spread(x, parts):
        with contextlib.suppress(KeyError):
            parts -= {}["missing"]
        try:
            each = x.shape[0] // parts
        except ZeroDivisionError:
            each = -1
        return affine(x, each * 1.0)

    x = torch.ones(12, device=DEVICE)
    for parts, each in ((3, 4), (0, -1), (4, 3), (0, -1)):
        assert_identical(warm_call(spread, x, parts), x * each)


def test_a_with_block_between_steps_is_not_taken_for_an_earlier_one():
    @tff.launcher
    def host(x):
        for _ in range(20):
            x = x + 1
            with contextlib.ExitStack() as stack:  # Some of these reuse a freed manager's address.
                for _ in range(20):
                    stack.enter_context(contextlib.suppress(KeyError))
        return x

    assert_identical(warm_call(host, torch.zeros(2)), torch.full((2,), 20.0))


def test_a_caught_error_that_only_a_trace_raises_chooses_no_branch():
    @tff.launcher
    def block_of(x):
        try:
            return {5: 1, 6: 2}[x.shape[0]]
        except TypeError:
            return 1

    assert [warm_call(block_of, randn(n)) for n in (5, 6)] == [1, 2]
