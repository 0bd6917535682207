"""With `graphs=True`, a plan's library calls are in its graph, and still mean what they meant."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import torch_triton_ffi as tff
from torch_triton_ffi import _native

from graph_calls import WARM_UP, check_hot, graph_lines, whole
from helpers import DEVICE, as_graphs, assert_identical
from sample_kernels import affine, launch_affine

pytestmark = pytest.mark.usefixtures("driver")
captured = tff.launcher(graphs=True)


def block(x, weight, factor=2.0):
    return affine(F.linear(affine(F.linear(x, weight), factor), weight), 1.0, x)


def block_reference(x, weight, factor=2.0):
    return F.linear(F.linear(x, weight) * factor, weight) + x


def as_graphs_once_hot(function, turn):
    return as_graphs(function) if turn >= WARM_UP else contextlib.nullcontext()


def check_one_graph(function, reference, make_arguments, **options):
    """As `check_hot`. Also, `tff.explain` must show every step in one graph."""
    check_hot(function, reference, make_arguments, **options)
    (line,) = graph_lines(function, *make_arguments(0))
    assert line.startswith("graph 1: ")


def check_torch_only(function, make_arguments, **options):
    """With no kernel of ours, a call can use a graph only if its torch calls were captured."""
    check_one_graph(captured(function), function, make_arguments, **options)


def test_a_whole_plan_is_one_launch(driver):
    fast, weight = captured(block), whole(8, 8)
    check_one_graph(fast, block_reference, lambda turn: (whole(4, 8), weight, turn / 2))
    if driver:
        before = driver.count("graph_launch"), driver.library_calls.capture_count
        fast(whole(4, 8), weight, 0.25)
        assert (driver.count("graph_launch") - 1, driver.library_calls.capture_count) == before


def test_a_weight_that_is_updated_or_replaced():
    weights = [whole(8, 8)]

    def arguments(turn):
        if turn in (10, 20, 30):
            weights[0] = whole(8, 8)
        return whole(4, 8), weights[0].copy_(whole(8, 8))

    check_torch_only(lambda x, w: x @ w.t(), arguments, warm_up=40)


def test_a_weight_whose_storage_is_swapped_under_it():
    weight = whole(8, 8)

    def arguments(turn):
        if turn == 10:
            weight.data = whole(8, 8)
        return whole(4, 8), weight

    check_torch_only(torch.mm, arguments, warm_up=20)


@pytest.mark.parametrize("width", [8, 160])
def test_one_plan_serves_the_weights_of_many_layers(width):
    weights = [whole(width, width) for _ in range(5)]
    check_torch_only(torch.mm, lambda turn: (whole(4, width), weights[turn % 5]), warm_up=40)


def test_arguments_that_are_kept_misaligned_strided_or_broadcast():
    kept = []

    def arguments(turn):
        kept.append(whole(8, 16, start=turn % 2))
        return kept[-1][:, ::2], kept[-1][:1, 3:11].expand(8, 8), kept[-1][:0]

    def function(x, row, empty):
        return x @ row.t() + x[2:3], empty * 2

    check_torch_only(function, arguments, warm_up=24)


def test_results_may_be_views_and_share_memory():
    def function(x):
        product = x @ x
        return product[1:], product.t(), product.sum(0), x[2], x.max(0)[1]

    fast = captured(function)
    check_one_graph(fast, function, lambda _: (whole(8, 8),))
    rows, transposed, _, row, _ = fast(x := whole(8, 8))
    assert rows.data_ptr() == transposed[0, 1].data_ptr() and row.data_ptr() == x[2].data_ptr()


def test_a_result_that_both_a_kernel_and_a_call_use():
    def function(x):
        doubled, out = affine(x, 2.0), torch.empty_like(x)
        torch.mm(doubled, x, out=out)
        launch_affine(doubled, doubled, 3.0)
        return doubled, out.add_(doubled)

    check_one_graph(
        captured(function), lambda x: (6 * x, 2 * x @ x + 6 * x), lambda _: (whole(8, 8),)
    )


def test_a_call_reads_what_a_kernel_has_just_written_to_an_overlapping_argument():
    @captured
    def function(x, tail):
        before = tail * 1
        launch_affine(x, x, 2.0)
        return before, tail * 1

    def with_copy(x):
        x = x.clone()
        return *function(x, x[4:]), x

    for turn in range(WARM_UP + 2):
        x = whole(16)
        with as_graphs_once_hot(function, turn):
            assert_identical(with_copy(x), (x[4:], 2 * x[4:], 2 * x))


def test_a_call_writes_a_tensor_that_stays_put_once_each_time():
    total = whole(8, 8)
    fast = captured(lambda total, x: total.add_(x * 2))
    expected = total.clone()
    for turn in range(WARM_UP + 2):
        with as_graphs_once_hot(fast, turn):
            version = total._version
            x = whole(8, 8)
            assert fast(total, x) is total and total._version == version + 1
        assert_identical(total, expected.add_(x * 2))
    assert len(graph_lines(fast, total, x)) == 1


def test_a_call_that_writes_a_moving_tensor_runs_between_graphs():
    def function(total, x):
        return total.add_(x * 2).neg()

    fast = captured(function)
    for turn in range(WARM_UP + 2):
        expected = (total := whole(8)) + 2 * (x := whole(8))
        with as_graphs_once_hot(fast, turn):
            assert_identical((fast(total, x), total), (-expected, expected))
    assert "add_.Tensor, because it writes in place" in graph_lines(fast, total, x)[1]


def test_running_statistics_are_written_although_the_schema_does_not_say_so():
    def function(x, mean, variance):
        return F.batch_norm(x * 2, mean, variance, training=True).neg()

    fast = captured(function)
    for _ in range(WARM_UP):
        x, ours = whole(8, 4), (whole(4), whole(4).abs())
        theirs = [tensor.clone() for tensor in ours]
        torch.testing.assert_close((fast(x, *ours), ours), (function(x, *theirs), theirs))
    assert tff.stats(fast).graph_calls > 0


def test_a_few_sizes_and_numbers_each_get_a_graph():
    def arguments(turn):
        return whole(2 + turn % 2, 8), 2 + turn // 2 % 2

    check_torch_only(lambda x, n: x @ x.t() * n, arguments, warm_up=32)


def test_a_call_whose_sizes_keep_changing_runs_between_graphs():
    def decode(x, weight, cache):
        return (x @ weight @ cache.t() @ cache @ weight).neg()

    fast, weight = captured(decode), whole(8, 8)
    check_hot(fast, decode, lambda turn: (whole(4, 8), weight, whole(9 + turn, 8)), warm_up=30)
    outside = "outside graphs: aten.matmul.default, because its sizes or numbers keep changing"
    lines = graph_lines(fast, whole(4, 8), weight, whole(9, 8))
    assert lines[0] == "graph 1: aten.matmul.default" and lines.count(outside) == 2
    assert lines[-1] == "graph 2: aten.matmul.default, aten.neg.default"


def test_sizes_that_settle_are_captured_again():
    fast = captured(lambda x: x.neg())
    check_hot(fast, torch.neg, lambda turn: (whole(2 + turn),), warm_up=24, graphs=False)
    check_one_graph(fast, torch.neg, lambda _: (whole(7),), warm_up=1040)


def test_a_call_that_waits_for_the_gpu_runs_between_graphs():
    def function(x, mask, value):
        return torch.index_put(x * 2, (mask,), value).neg()

    fast = captured(function)
    arguments = lambda _: (whole(8), whole(8) > 0, whole(1))  # noqa: E731
    check_hot(fast, function, arguments, warm_up=20)
    assert [line.split(",")[0] for line in graph_lines(fast, *arguments(0))] == [
        "graph 1: aten.mul.Tensor",
        "outside graphs: aten.index_put.default",
        "graph 2: aten.neg.default",
    ]


@pytest.mark.stand_in
def test_a_call_that_copies_from_the_host_is_not_replayed(driver, monkeypatch):
    monkeypatch.setattr(driver.library_calls, "copying_from_host", {torch.ops.aten.neg.default})
    fast = captured(lambda x: x.neg())
    check_hot(fast, torch.neg, lambda _: (whole(8),), graphs=False)
    assert "capturing it failed" in graph_lines(fast, whole(8))[0]


@pytest.mark.stand_in
def test_a_call_whose_capture_failed_is_tried_again(driver, monkeypatch):
    fast = captured(lambda x: x.neg())
    with monkeypatch.context() as patch:
        patch.setattr(driver.library_calls, "copying_from_host", {torch.ops.aten.neg.default})
        check_hot(fast, torch.neg, lambda _: (whole(8),), graphs=False)
    check_one_graph(fast, torch.neg, lambda _: (whole(8),), warm_up=1040)


@pytest.mark.parametrize("name", ["inverse", "det", "cholesky_inverse", "linalg_inv", "fft_fft"])
def test_a_call_whose_library_allocates_for_itself_is_not_captured(name):
    op, eye = getattr(torch.ops.aten, name), torch.eye(3, device=DEVICE)
    fast, arguments = captured(lambda x: op(x)), lambda _: (whole(3, 3).tril(-1) + eye,)
    check_hot(fast, op, arguments, graphs=False)
    assert "its library keeps memory" in graph_lines(fast, *arguments(0))[0]


def test_a_custom_op_runs_on_every_call():
    calls = []

    @torch.library.custom_op("test::counted_negation", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return -x

    counted.register_fake(torch.empty_like)
    fast = captured(lambda x: counted(x * 2) * 3)
    check_hot(fast, lambda x: x * -6, lambda _: (whole(8),), calls=4)
    assert len(calls) == WARM_UP + 4
    assert "because it is a custom op" in graph_lines(fast, whole(8))[1]


def test_results_that_would_crowd_the_arena_are_spread_over_several_graphs():
    def every_state(x):
        states = [x]
        for _ in range(72):
            states.append(states[-1].neg())
        return states[1:]

    fast, shape = captured(every_state), (2**17,)
    check_hot(fast, every_state, lambda turn: (whole(*shape),), calls=1)
    first, between, second = graph_lines(fast, whole(*shape))
    assert (first[:8], second[:8]) == ("graph 1:", "graph 2:")
    assert between.endswith("one graph would hold too many results in its arena")


def test_large_tensors_are_not_copied():
    fast = captured(lambda x: x.neg())
    for count, reason in ((400_000, "would have to copy too much"), (3_000_000, "are too large")):
        check_hot(fast, torch.neg, lambda _: (whole(count),), warm_up=6, calls=1, graphs=False)  # noqa: B023
        assert reason in graph_lines(fast, whole(count))[0]
    check_one_graph(fast, torch.neg, lambda _: (whole(8),))


@pytest.mark.parametrize("count", [400_000, 3_000_000])
def test_large_calls_between_small_ones_are_not_captured(count):
    fast, large = captured(lambda x: x.neg()), whole(count)
    for _ in range(6):
        check_hot(fast, torch.neg, lambda _: (whole(8),))
        check_hot(fast, torch.neg, lambda _: (large.clone(),), warm_up=0, calls=1, graphs=False)


def test_a_launch_changes_its_grid_and_variant_in_a_captured_graph():
    def function(x, data, out):
        launch_affine(data, out, 2.0)
        return x.neg()

    fast = captured(function)
    for turn in range(WARM_UP + 6):
        count = (3, 2048, 1040)[turn % 3]
        data, out = whole(count, start=turn % 2), whole(count)
        with as_graphs_once_hot(fast, turn):
            assert_identical((fast(x := whole(8), data, out), out), (-x, data * 2))


def test_an_empty_grid_in_a_captured_graph():
    @captured
    def function(x, data, count):
        launch_affine(data[:count], data[:count], 2.0)
        return x.neg()

    for count in [2, 3] * WARM_UP + [0, 3]:
        expected = (data := whole(8)).clone()
        expected[:count] *= 2
        assert_identical((function(x := whole(8), data, count), data), (-x, expected))
    assert tff.stats(function).graph_calls > 0


def test_a_librarys_settings_are_part_of_the_key():
    fast, arguments = captured(torch.mm), lambda _: (whole(8, 8), whole(8, 8))
    check_hot(fast, torch.mm, arguments)
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=torch.backends.cudnn.allow_tf32):
        fast(*arguments(0))
        check_hot(fast, torch.mm, arguments, warm_up=0, calls=1, graphs=False)
    check_hot(fast, torch.mm, arguments, warm_up=0)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast(DEVICE, torch.bfloat16)]
)
def test_modes(mode):
    with mode():
        weight = whole(8, 8)
        check_torch_only(lambda x, w: F.linear(x, w).t(), lambda _: (whole(4, 8), weight))


@pytest.mark.stand_in
@pytest.mark.parametrize("call", ["cuStreamBeginCapture", "cuGraphInstantiate", "cuGraphLaunch"])
def test_a_failure_of_the_driver_falls_back(call, driver):
    weight = whole(8, 8)
    with driver.failing(call):
        fast = captured(lambda x, w: (x @ w).neg())
        check_hot(fast, lambda x, w: -x @ w, lambda _: (whole(4, 8), weight), graphs=False)
    assert _native.graphs.bytes_in_use() == 0
