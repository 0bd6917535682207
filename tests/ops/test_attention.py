"""When `tff.attention` uses its kernel, and how it works with the rest of PyTorch."""

import copy
import pickle

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import torch_triton_ffi as tff
from torch_triton_ffi.ops.short_attention import (
    MOST_QUERIES,
    short_attention,
    suits_kernel,
)

from attention_cases import (
    SPLIT,
    _fresh_start,  # noqa: F401
    _no_earlier_plans,  # noqa: F401
    assert_exact,
    check,
    inputs,
    sdpa,
    some_keys,
    uses_kernel,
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
from op_cases import bf16, f16, f64

pytestmark = pytest.mark.usefixtures("quick_compiles")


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
