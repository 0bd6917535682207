"""`tff.attention`, beside SDPA in float64.

On the CPU each kernel variant costs a C++ compile, so most tests keep the defaults of `inputs`.
"""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import torch_triton_ffi as tff
from torch_triton_ffi.ops.short_attention import (
    LONGEST_UNSPLIT,
    MOST_QUERIES,
    short_attention,
    suits_kernel,
)

from bundles import NO_TRITON
from helpers import (
    DEVICE,
    assert_identical,
    gradients,
    natively,
    python_frames,
    randn,
    run_script,
    warm_call,
)
from op_cases import bf16, f16, f32, f64

pytestmark = pytest.mark.usefixtures("quick_compiles")

SPLIT = LONGEST_UNSPLIT + 90
SINGLE_AND_SPLIT = pytest.mark.parametrize("keys", [70, SPLIT])


@pytest.fixture(scope="module")
def _no_earlier_plans():
    tff.reset()


@pytest.fixture(autouse=True)
def _fresh_start(_no_earlier_plans):
    """Unlike conftest.py's, this keeps plans from test to test, because traces take the time."""
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def recorder(driver):
    """The stand-in driver, which here runs no kernel. Its plans must not serve other tests."""
    tff.reset()
    driver.executes = False
    yield driver
    tff.reset()


def inputs(keys=70, queries=3, dtype=f32, batch=2, heads=(4, 2), widths=(24, 40)):
    """`q` as an attention layer has it, and `k` and `v` as a cache has them."""
    q = randn(batch, queries, heads[0], widths[0], dtype=dtype).transpose(1, 2)
    return q, *(randn(batch, heads[1], keys, width, dtype=dtype) for width in widths)


def some_keys(*shape):
    return randn(*shape) > -0.5


def sdpa(q, k, v, mask=None, is_causal=False, scale=None):
    return F.scaled_dot_product_attention(
        q, k, v, attn_mask=mask, is_causal=is_causal, scale=scale, enable_gqa=True
    )


def assert_exact(out, *args, **options):
    """`out` is SDPA's result in float64, to within the rounding of its own dtype."""
    wide = (a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args)
    tolerance = torch.finfo(out.dtype).eps * (30 if out.dtype == f32 else 2)
    torch.testing.assert_close(out.double(), sdpa(*wide, **options), atol=tolerance, rtol=tolerance)


def uses_kernel(*args, **options):
    return "attend[" in str(tff.explain(tff.attention, *args, **options))


def check(*args, **options):
    """A warm call is native, launches our kernel and is right."""
    out = warm_call(tff.attention, *args, **options)
    assert uses_kernel(*args, **options) and out.dtype == args[0].dtype
    assert_exact(out, *args, **options)
    return out


@SINGLE_AND_SPLIT
def test_grouped_heads_with_unequal_widths(keys):
    args = inputs(keys)
    before = copy.deepcopy(args)
    assert check(*args).transpose(1, 2).is_contiguous()
    assert_identical(args, before)


@pytest.mark.parametrize("scale", [0.7, -0.1, 0.0])
def test_a_scale(scale):
    check(*inputs(), scale=scale)


@pytest.mark.parametrize("keys, queries", [(70, 3), (SPLIT, 13), (2, 5)])
def test_causal_attention_is_aligned_to_the_first_key(keys, queries):
    check(*inputs(keys, queries), is_causal=True)


@pytest.mark.usefixtures("small_products")
def test_a_short_prompt_in_16_bits_uses_the_kernel_at_any_length():
    def prompt(tokens, dtype=f16):
        return inputs(tokens, tokens, dtype, batch=1, widths=(16, 16))

    check(*prompt(40), is_causal=True)
    for tokens in (9, 17, 64, 101):
        args = prompt(tokens)
        with tff.frozen(), natively(tff.attention):
            assert_exact(tff.attention(*args, is_causal=True), *args, is_causal=True)
    check(*prompt(40), some_keys(40, 40))
    assert not suits_kernel(*prompt(40, f32), None)
    assert suits_kernel(*prompt(4096), None) and not suits_kernel(*prompt(4097), None)


def test_a_group_with_more_rows_than_one_tile():
    check(*inputs(SPLIT, 11, heads=(10, 2)))


def test_many_programs_do_not_split_their_keys():
    args = inputs(SPLIT, batch=128)
    check(*args)
    assert "combine_splits" not in str(tff.explain(tff.attention, *args))


def test_more_splits_than_blocks_of_keys_to_fill_them():
    check(*inputs(64 * 128 + 1, batch=1))


@pytest.mark.parametrize("dtype", [bf16, f16], ids=str)
def test_decoding_in_16_bits(dtype):
    args = inputs(70 if dtype == bf16 else SPLIT, 1, dtype, batch=1, widths=(16, 16))
    check(*args, randn(1, 1, 1, args[1].shape[2], dtype=dtype))


@pytest.mark.parametrize("shape", [(2, 4, 3, 70), (2, 1, 1, 70), (4, 1, 70), (3, 70), (3, 1)])
def test_a_mask_broadcasts(shape):
    check(*inputs(), some_keys(*shape) if len(shape) == 4 else randn(*shape))


@SINGLE_AND_SPLIT
@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(f32).min])
def test_hidden_rows_and_hidden_blocks_of_keys(keys, hidden):
    mask = torch.full((3, keys), hidden, device=DEVICE)
    mask[1, -2:] = mask[2, :2] = True if hidden is False else 0.0
    out = check(*inputs(keys), mask)
    # The lowest finite number absorbs every score, so that row is a plain average of the values.
    assert (out[:, :, 0] == 0).all() == (hidden != torch.finfo(f32).min)


@SINGLE_AND_SPLIT
def test_huge_scores_do_not_overflow_and_nan_spreads(keys):
    q, k, v = inputs(keys)
    check(q * 1e15, k, v)
    k[0, 1, 5, 0] = torch.nan
    assert_identical(warm_call(tff.attention, q, k, v).isnan(), sdpa(q, k, v).isnan())


def test_a_slice_of_a_cache_reads_nothing_around_it():
    q, k, v = inputs()
    caches = [torch.full((2, 90, 2, t.shape[3] + 8), torch.nan, device=DEVICE) for t in (k, v)]
    views = [cache.transpose(1, 2)[:, :, 9:79, :-8] for cache in caches]
    check(q, views[0].copy_(k), views[1].copy_(v), some_keys(70, 6).t()[::2])


def test_strided_expanded_and_misaligned_inputs():
    q, k, v = inputs()
    check(randn(2, 4, 3, 48)[..., ::2], k.mT.contiguous().mT, v[:1, :1].expand_as(v))
    check(*(randn(*t.shape[:3], t.shape[3] + 1)[..., 1:] for t in (q, k, v)))


def test_a_new_key_length_costs_no_trace_and_no_compile():
    tff.reset()
    for first, lengths in ((5, [*range(2, 50), LONGEST_UNSPLIT]), (SPLIT, [513, 1024, 4096, 4111])):
        tff.attention(*inputs(first), some_keys(2, 1, 3, first))
        for keys in lengths:
            args = (*inputs(keys), some_keys(2, 1, 3, keys))
            with tff.frozen(), natively(tff.attention):
                assert_exact(tff.attention(*args), *args)


def test_calls_of_the_private_op_count_as_its_own():
    """A patched model makes such calls."""
    tff.reset()
    for _ in range(2):
        short_attention(*inputs(), None, False, None)
    assert tff.stats()["tff::attention"].native_calls == 1


def test_a_warm_call_runs_no_python():
    args = inputs()
    warm_call(tff.attention, *args)
    assert python_frames(lambda: tff.attention(*args)) == []


LEFT_TO_SDPA = {
    "many queries": lambda: inputs(queries=MOST_QUERIES + 1, widths=(8, 8)),
    "float64": lambda: inputs(dtype=f64, widths=(8, 8)),
    "wide": lambda: inputs(widths=(264, 264)),
    "three dimensions": lambda: [t[0] for t in inputs()],
    "a broadcast batch": lambda: (inputs()[0], *inputs(batch=1)[1:]),
    "no batch": lambda: inputs(batch=0, widths=(8, 8)),
    "no queries": lambda: inputs(queries=0, widths=(8, 8)),
    "no keys": lambda: inputs(keys=0, widths=(8, 8)),
}


@pytest.mark.parametrize("case", LEFT_TO_SDPA)
def test_other_calls_run_sdpa_natively(case):
    args = LEFT_TO_SDPA[case]()
    assert not suits_kernel(*args, None)
    assert_identical(warm_call(tff.attention, *args), sdpa(*args))


@pytest.mark.parametrize("back_end", ["flash", "mem_efficient", "cudnn", "math"])
def test_a_warm_call_notices_that_a_back_end_is_off(back_end):
    args = inputs(heads=(2, 2), widths=(24, 24))  # Two back ends take these, on either device.
    ours = check(*args)
    enable = getattr(torch.backends.cuda, f"enable_{back_end}_sdp")
    enable(False)
    try:
        assert not torch.equal(ours, sdpa(*args))
        assert_identical(tff.attention(*args), sdpa(*args))
        assert_identical(warm_call(tff.attention, *args), sdpa(*args))
    finally:
        enable(True)
    with natively(tff.attention):
        assert_identical(tff.attention(*args), ours)


def test_a_warm_caller_notices_sdpa_kernel():
    args, layer = inputs(), tff.launcher(lambda *args: -tff.attention(*args))
    ours = warm_call(layer, *args)
    with sdpa_kernel(SDPBackend.MATH):
        assert not torch.equal(ours, -sdpa(*args))
        assert_identical(layer(*args), -sdpa(*args))
    order = ("MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION")
    with sdpa_kernel([getattr(SDPBackend, name) for name in order], set_priority=True):
        assert not uses_kernel(*args)


@pytest.mark.parametrize("learnt", [(0, 1, 2), (3,)], ids=str)
def test_gradients_are_those_of_sdpa(learnt):
    args = [t.requires_grad_(i in learnt) for i, t in enumerate((*inputs(), randn(3, 70)))]
    for _ in range(2):
        gradients(tff.attention, *args)
    with natively(tff.attention):
        torch.testing.assert_close(gradients(tff.attention, *args), gradients(sdpa, *args))
    with torch.no_grad():
        check(*args)


def test_second_derivatives_and_forward_mode():
    # Only SDPA's math back end has these derivatives, and no other takes these widths.
    q, k, v = inputs(widths=(22, 40))

    def second(fn):
        x = q.clone().requires_grad_()
        (first,) = torch.autograd.grad(fn(x, k, v).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    def tangent(fn):
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(q, q.cos())
            return torch.autograd.forward_ad.unpack_dual(fn(dual, k, v)).tangent

    for derivative in (second, second, second, tangent):
        torch.testing.assert_close(derivative(tff.attention), derivative(sdpa))


@pytest.mark.parametrize("fn", [tff.attention, torch.ops.tff.attention], ids=["function", "op"])
def test_vmap_keeps_the_gradient(fn):
    _, k, v = inputs()
    q = randn(5, 2, 4, 3, 24, requires_grad=True)
    batched = (torch.vmap(each, (0, None, None)) for each in (fn, sdpa))
    torch.testing.assert_close(*(gradients(each, q, k, v) for each in batched))


def test_autocast_casts_as_for_sdpa_and_keeps_the_kernel():
    q, k, v = inputs(70, 1, batch=1, widths=(16, 16))
    args = (q, k, v.to(bf16), randn(1, 1, 1, 70))
    cast = [t.to(bf16) for t in args]
    with torch.autocast(DEVICE, bf16):
        assert suits_kernel(*cast) and not suits_kernel(*cast[:3], args[3])
        assert not suits_kernel(q, k, v, None)
        out = warm_call(tff.attention, *args)
        assert tff.attention(*inputs(dtype=f64)).dtype == f64
    assert_identical(out, check(*cast))


def test_the_op_is_native_and_passes_opcheck():
    args = (*inputs(), some_keys(3, 70))
    expected = torch.ops.tff.attention(*args)
    with natively(tff.attention):
        assert_identical(torch.ops.tff.attention(*args), expected)
    assert_exact(expected, *args)
    # The tests of torch.compile cover what opcheck's slow test of AOTAutograd would.
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    torch.library.opcheck(short_attention, (*args, False, None), test_utils=checks)
    learnt = [t.requires_grad_() for t in inputs()]
    torch.library.opcheck(torch.ops.tff.attention, learnt, test_utils=checks)
    assert tff.attention(*(t.to("meta") for t in args)).shape == expected.shape


@pytest.mark.parametrize("fn", [tff.attention, torch.ops.tff.attention], ids=["function", "op"])
def test_one_compiled_graph_serves_every_key_length(fn):
    compiled = torch.compile(lambda *a: fn(*a), fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*inputs(), some_keys(3, 70))
    for keys in (9, SPLIT):
        args = (*inputs(keys), some_keys(3, keys))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_exact(compiled(*args), *args)
            with natively(short_attention):
                compiled(*args)


def test_a_compiled_call_has_a_gradient():
    compiled = torch.compile(tff.attention, fullgraph=True, backend="aot_eager")
    args = [t.requires_grad_() for t in inputs()]
    torch.testing.assert_close(gradients(compiled, *args), gradients(sdpa, *args))


class Layer(torch.nn.Module):
    def forward(self, q, k, v):
        return tff.attention(q, k, v)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_the_kernel_and_a_gradient(strict):
    keys = {2: torch.export.Dim("keys", min=2, max=10_000)}
    program = torch.export.export(Layer(), inputs(), dynamic_shapes=({}, keys, keys), strict=strict)
    assert "tff.attention" in program.graph_module.code
    exported, args = program.module(), inputs(SPLIT)
    expected = check(*args)
    exported(*args)
    with natively(tff.attention):
        assert_identical(exported(*args), expected)
    args = [t.requires_grad_() for t in args]
    torch.testing.assert_close(gradients(exported, *args), gradients(sdpa, *args))


def test_an_exported_program_may_take_any_number_of_queries():
    queries = {2: torch.export.Dim("queries", min=2, max=100)}
    exported = torch.export.export(Layer(), inputs(), dynamic_shapes=(queries, {}, {})).module()
    for args in (inputs(queries=2), inputs(queries=50)):
        assert_exact(exported(*args), *args)


def test_flops_are_those_of_sdpa():
    def flops(fn):
        with FlopCounterMode(display=False) as counter:
            fn(*inputs())
        return counter.get_flop_counts()["Global"]

    assert flops(tff.attention) == {torch.ops.tff._short_attention: sum(flops(sdpa).values())}


MISTAKES = {
    "'q' to be a strided float16.*int64": lambda q, k, v: (q.long(), k, v),
    "'v' to have the dtype of 'q'.*Convert": lambda q, k, v: (q, k, v.half()),
    "same device.*'k' is on meta": lambda q, k, v: (q, k.to("meta"), v),
    "'q' to have shape .*heads, tokens, width": lambda q, k, v: (q[0, 0], k, v),
    "heads of 'k' to divide that of 'q', 3, but got 2": lambda q, k, v: (q[:, :3], k, v),
    "heads of 'k' to divide.*got 0": lambda q, k, v: (q[:, :0], k[:, :0], v[:, :0]),
    "'k' to have the width of 'q', 24, but got 40": lambda q, k, v: (q, v, v),
    "'v' to have as many tokens as 'k', 70, but got 69": lambda q, k, v: (q, k, v[:, :, 1:]),
    "'mask' to be bool.*int64": lambda *qkv: (*qkv, some_keys(3, 70).long()),
    r"'mask' to broadcast.*\[4, 3, 70\].*\[3, 71\]": lambda *qkv: (*qkv, some_keys(3, 71)),
    "same device.*'mask' is on meta": lambda *qkv: (*qkv, some_keys(3, 70).to("meta")),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    args = (*MISTAKES[message](*inputs()), None)[:4]
    assert not suits_kernel(*args)
    with pytest.raises(tff.Error, match=f"tff::attention: expected.*{message}"):
        tff.attention(*args)
    with pytest.raises(tff.Error, match="suit its kernel.*Call tff.attention"):
        short_attention(*args, False, None)


def test_a_mask_with_is_causal_is_left_to_sdpa():
    with pytest.raises(RuntimeError, match="attn_mask should not be set when is_causal"):
        tff.attention(*inputs(), some_keys(3, 70), True)


def test_it_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(tff.attention)) is tff.attention
    assert copy.deepcopy(tff.attention) is tff.attention


def test_a_users_launcher_may_have_its_name(tmp_path):
    @tff.launcher
    def attention(q):
        return -q

    tff.reset()
    args = inputs()
    warm_call(attention, args[0])
    tff.attention(*args)
    assert tff.stats()["tff::attention"].native_calls == 0
    tff.save(tmp_path / "both.tff", [attention, tff.attention])
    run_script(
        tmp_path,
        NO_TRITON
        + f"""
import torch, torch_triton_ffi as tff
from torch_triton_ffi.ops.attention import reference

loaded = tff.load({str(tmp_path / "both.tff")!r})
assert loaded["tff::attention"] is tff.attention and loaded["attention"] is not tff.attention
torch.set_default_device({DEVICE!r})
q, k, v = torch.randn(2, 3, 4, 24).transpose(1, 2), *(torch.randn(2, 2, 9, w) for w in (24, 40))
torch.set_default_device(None)
torch.testing.assert_close(tff.attention(q, k, v), reference(q, k, v))
assert tff.stats(tff.attention).python_calls == 0
""",
    )


def test_a_precompiled_call_is_native_at_once():
    tff.reset()
    tff.precompile(tff.attention, *(t.to("meta") for t in inputs(SPLIT)))
    args = inputs(3000)
    with tff.frozen(), natively(tff.attention):
        assert_exact(tff.attention(*args), *args)
    with sdpa_kernel(SDPBackend.MATH):
        assert_identical(tff.attention(*args), sdpa(*args))


def test_precompiling_for_a_gpu_whose_size_is_unknown():
    tff.reset()
    prompt = inputs(40, 40, f16, batch=1, widths=(16, 16))
    tff.precompile(tff.attention, *(t.to("meta") for t in prompt), target="sm_87")
    assert tff.stats(tff.attention).traces == 1 and tff.stats(short_attention).traces == 0
    tff.reset()


def test_the_interpreter_and_dtensor(tmp_path):
    """Each needs a process of its own, and they can share one."""
    script = f"""
        import torch, torch.distributed as dist, torch_triton_ffi as tff
        from torch.distributed.tensor import Shard, distribute_tensor
        from torch_triton_ffi.ops.attention import reference, short_attention

        for dtype, keys in ((torch.float32, 70), (torch.bfloat16, {SPLIT}), (torch.float16, 9)):
            q, k, v = (torch.randn(1, *shape, 24).to(dtype) for shape in ((4, 2), *[(2, keys)] * 2))
            tolerance = torch.finfo(dtype).eps * (30 if dtype == torch.float32 else 3)
            for mask in (None, torch.randn(2, keys) > 0, torch.randn(2, keys)):
                exact = reference(q.float(), k.float(), v.float(), mask)
                assert (tff.attention(q, k, v, mask) - exact).abs().max() < tolerance
        assert tff.stats(short_attention).python_calls == 9

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
        # Unequal widths get SDPA's math back end, its only one with DTensor rules on the CPU.
        args = [torch.randn(2, 2, 3, width) for width in (8, 8, 4)]
        sharded = [distribute_tensor(t, mesh, [Shard(0)]) for t in args]
        for fn in (tff.attention, torch.ops.tff.attention):
            assert fn(*sharded).placements == reference(*sharded).placements
            assert torch.equal(fn(*sharded).full_tensor(), reference(*args))
        dist.destroy_process_group()
    """
    run_script(tmp_path, script, TRITON_INTERPRET=1)


@pytest.mark.stand_in
def test_one_gpu_variant_serves_every_key_length(recorder):
    """The strides of a cache that is 24 wide are multiples of 16 only at even lengths."""
    for keys in (7, 8, 16, 33):
        mask = some_keys(1, 40)[:, -keys:]  # Its alignment changes too.
        warm_call(tff.attention, *inputs(keys, 1, f16, batch=1), mask)
    (variant,) = {launch.compiled for launch in recorder.launches}
    assert "cp.async.cg" in variant.asm["ptx"]  # Keys are still loaded 16 bytes at a time.


@pytest.mark.stand_in
@pytest.mark.parametrize("dtype, width", [(bf16, 128), (f32, 256)], ids=str)
def test_the_largest_tiles_fit_in_shared_memory(recorder, dtype, width):
    args = inputs(SPLIT, 16, dtype, widths=(width, width))
    warm_call(tff.attention, *args, randn(16, SPLIT))
    assert len(recorder.launches) == 4
    for launch in recorder.launches:
        assert launch.shared_bytes <= 96 * 1024 and "tf32" not in launch.compiled.asm["ptx"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [bf16, f16, f32], ids=str)
@pytest.mark.parametrize(
    "heads, queries, widths",
    [
        ((32, 8), 1, (128, 128)),
        ((9, 3), 1, (64, 64)),
        ((8, 8), 5, (80, 80)),
        ((71, 1), 2, (96, 96)),
        ((16, 2), 16, (192, 128)),
        ((8, 1), 4, (256, 256)),
        ((4, 2), 3, (5, 20)),
    ],
    ids=str,
)
def test_the_shapes_of_models(heads, queries, widths, dtype):
    tff.reset()
    for keys, kind in itertools.product((1, 77, 513, 20_001), ("none", "bool", "additive")):
        shape = (2, 1, queries, keys)
        masks = {"none": None, "bool": some_keys(*shape), "additive": randn(*shape, dtype=dtype)}
        check(*inputs(keys, queries, dtype, 2, heads, widths), masks[kind])


@pytest.mark.gpu
@pytest.mark.parametrize("heads, width", [((9, 3), 64), ((4, 2), 128)], ids=str)
def test_the_prompts_of_models(heads, width):
    tff.reset()
    for tokens in (33, 300, LONGEST_UNSPLIT + 9):
        args = inputs(tokens, tokens, bf16, 1, heads, (width, width))
        check(*args, is_causal=True)
        check(*args, some_keys(1, 1, tokens, tokens))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    q, k, v = inputs(SPLIT, 1, bf16, batch=3, widths=(64, 64))
    memory = torch.empty(2**31 + 2**20, dtype=bf16, device=DEVICE)
    check(q, memory.as_strided(k.shape, (2**30, *k.stride()[1:])).copy_(k), v)
