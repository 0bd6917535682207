"""Stores that are hard to find in a kernel's IR still count as writes, and loads still do not."""

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia import hopper
from triton.language import core

import torch_triton_ffi as tff
from torch_triton_ffi.kernel import writes

import stand_in
from helpers import DEVICE, define, natively, randn, run_script, warm_call

tma = gl.nvidia.hopper.tma
# Triton 3.9 has only the first name of each pair.
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@pytest.fixture(autouse=True)
def _compile_only(driver):
    """The stand-in's interpreter runs neither Gluon nor assembly."""
    if driver:
        driver.executes = False


@pytest.fixture
def only_binaries_are_kept(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_STORE_BINARY_ONLY", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    # The stand-in has no PTX to read. These kernels take two pointers, and two for scratch.
    monkeypatch.setattr(stand_in, "ptx_parameter_sizes", lambda _: [8] * 4)


def written_by(kernel, *constants, **options):
    """Which of `source` and `target` must be in mutates_args for an op to launch `kernel`."""

    def launch(source: Tensor, target: Tensor) -> None:
        kernel[(1,)](source, target, *constants, **options)

    tensors, declared = (randn(256), randn(256)), []
    while True:
        try:
            warm_call(define(launch, mutates_args=declared), *tensors)
            return declared
        except RuntimeError as error:
            name = next((n for n in ("source", "target") if f"argument '{n}'" in str(error)), None)
            if name is None or name in declared:
                raise
            declared = sorted([*declared, name])


@gluon.jit
def _rest():
    pass


@gluon.jit
def _triple_into(target, source):
    index = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(target + index, gl.load(source + index) * 3)


@gluon.jit
def _advanced(pointer):
    return (pointer + 128,)


@gluon.jit
def partitioned(source, target, WHERE: gl.constexpr):
    if WHERE == "default":
        gl.warp_specialize([(_triple_into, (target, source)), (_rest, ())], [4], [80])
    elif WHERE == "worker":
        gl.warp_specialize([(_rest, ()), (_triple_into, (target, source))], [4], [80])
    elif WHERE == "second worker":
        gl.warp_specialize(
            [(_rest, ()), (_rest, ()), (_triple_into, (target + 1, source))], [4, 4], [80, 80]
        )
    else:
        (moved,) = gl.warp_specialize([(_advanced, (target,)), (_rest, ())], [4], [80])
        _triple_into(moved, source)


@pytest.mark.parametrize("where", ["default", "worker", "second worker", "result"])
def test_a_store_in_a_gluon_partition(where):
    assert written_by(partitioned, where) == ["target"]


@gluon.jit
def through_device_descriptors(source, target):
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 32, rank=2)
    reader = tma.make_tensor_descriptor(source, [8, 32], [32, 1], [8, 32], layout)
    writer = tma.make_tensor_descriptor(target, [8, 32], [32, 1], [8, 32], layout)
    tile = gl.allocate_shared_memory(gl.float32, [8, 32], layout)
    barrier = gl.allocate_shared_memory(gl.int64, [1], gl.nvidia.hopper.mbarrier.MBarrierLayout())
    gl.nvidia.hopper.mbarrier.init(barrier, count=1)
    gl.nvidia.hopper.mbarrier.expect(barrier, 1024)
    tma_load(reader, [0, 0], barrier, tile)
    gl.nvidia.hopper.mbarrier.wait(barrier, 0)
    tma_store(writer, [0, 0], tile)
    tma.store_wait(0)


def test_a_store_through_a_descriptor_that_a_gluon_kernel_makes():
    assert written_by(through_device_descriptors) == ["target"]


@triton.jit
def assembled(source, target, TEXT: tl.constexpr, AS_INTEGERS: tl.constexpr):
    index = tl.arange(0, 128)
    first, second = source + index, target + index
    if AS_INTEGERS:
        first, second = first.to(tl.int64), second.to(tl.int64)
    tl.inline_asm_elementwise(TEXT, "=r,l,l", [first, second], tl.int32, False, 1)


LOAD = "ld.global.b32 $0, [$1];"


@pytest.mark.parametrize("as_integers", [False, True])
@pytest.mark.parametrize(
    "text, written",
    [
        (LOAD + " // st.global is not used\n", []),
        (LOAD + " prefetch.global.L2 [$2];", []),
        (LOAD + " st.global.b32 [$2], $0;", ["target"]),
        (LOAD + " red.global.add.u32 [$2 + 4], $0;", ["target"]),
        ("atom.global.exch.b32 $0, [$1], 1;", ["source"]),
        # An address that the assembly computes could come from either.
        ("{ .reg .u64 a; add.u64 a, $2, 4; " + LOAD + " st.b32 [a], $0; }", ["source", "target"]),
    ],
)
def test_a_store_in_inline_assembly(text, written, as_integers):
    assert written_by(assembled, text, as_integers) == written


@core.extern
def _poke(address, _semantic=None):
    types = {(core.int64,): ("poke", core.int32)}
    return core.extern_elementwise("", "", [address], types, is_pure=False, _semantic=_semantic)


@triton.jit
def calls_a_library(source, target):
    _poke((target + (tl.load(source) > 0).to(tl.int32)).to(tl.int64))


def test_a_pointer_that_an_impure_library_function_takes(tmp_path):
    (library := tmp_path / "poke.ll").write_text("""
        target triple = "nvptx64-nvidia-cuda"
        define i32 @poke(i64 %address) {
          %p = inttoptr i64 %address to ptr addrspace(1)
          store i32 0, ptr addrspace(1) %p
          ret i32 0
        }""")
    assert written_by(calls_a_library, extern_libs={"poke": str(library)}) == ["target"]


@triton.jit
def _larger(first, second):
    return tl.maximum(first, second)


@triton.jit
def indirect(source, target, HOW: tl.constexpr):
    address = target.to(tl.int64)
    if HOW == "memory":
        table = source.to(tl.pointer_type(tl.int64))
        tl.store(table, address)
        address = tl.load(table, volatile=True)
    else:
        address = tl.reduce(address + tl.arange(0, 32) * 4, 0, _larger)
    tl.store(address.to(tl.pointer_type(tl.float32)), 1.0)


def test_a_pointer_that_passes_through_memory_or_a_reduction():
    assert written_by(indirect, "memory") == ["source", "target"]
    assert written_by(indirect, "reduction") == ["target"]


@triton.jit
def at_a_distance(source, target, HOW: tl.constexpr):
    if HOW == "difference":
        tl.store(source + (target.to(tl.int64) - source.to(tl.int64)) // 4, 1.0)
    else:
        tl.store(target + source.to(tl.int64) % 16, 1.0)


def test_an_offset_that_is_computed_from_a_pointer():
    assert "target" in written_by(at_a_distance, "difference")
    assert written_by(at_a_distance, "alignment") == ["target"]


@gluon.jit
def from_im2col(source, target):
    tile = gl.allocate_shared_memory(gl.float32, [16, 32], source.layout)
    barrier = gl.allocate_shared_memory(gl.int64, [1], gl.nvidia.hopper.mbarrier.MBarrierLayout())
    gl.nvidia.hopper.mbarrier.init(barrier, count=1)
    gl.nvidia.hopper.mbarrier.expect(barrier, 2048)
    tma.async_load_im2col(source, [0, 0, 0, 0], [0, 0], barrier, tile)
    gl.nvidia.hopper.mbarrier.wait(barrier, 0)
    gl.store(target, 1.0)


@pytest.mark.skipif(not hasattr(tma, "async_load_im2col"), reason="needs im2col descriptors")
def test_a_store_beside_an_im2col_descriptor():
    def launch(source: Tensor, target: Tensor) -> None:
        descriptor = hopper.TensorDescriptorIm2Col.from_tensor(
            source,
            [16, 32],
            gl.NVMMASharedLayout(128, 32, rank=2),
            pixel_box_lower_corner=[0, 0],
            pixel_box_upper_corner=[0, 0],
        )
        from_im2col[(1,)](descriptor, target)

    with pytest.raises(RuntimeError, match="writes to argument 'target'"):
        define(launch, mutates_args=["source"])(randn(1, 4, 4, 32), randn(1))
    with pytest.warns(RuntimeWarning, match="im2col"):
        define(launch, mutates_args=["target"])(randn(1, 4, 4, 32), randn(1))


def copying_kernel():
    """A new one, which Triton has yet to compile."""

    @triton.jit
    def triple_into(source, target):
        index = tl.arange(0, 128)
        tl.store(target + index, tl.load(source + index) * 3)

    return triple_into


def test_an_op_of_a_later_triton_counts_as_a_write(monkeypatch):
    monkeypatch.setattr(writes, "_STORES", set())
    monkeypatch.setattr("torch_triton_ffi.backends.cuda.BACKEND._written", {})
    assert written_by(copying_kernel()) == ["target"]


@pytest.mark.usefixtures("only_binaries_are_kept")
def test_a_kernel_whose_ir_triton_did_not_keep():
    kernel = copying_kernel()
    assert written_by(kernel) == ["target"]
    assert "ttir" not in kernel[(1,)](randn(128), randn(128)).asm
    assert written_by(gluon.jit(partitioned.fn), "worker") == ["target"]
    assert tff.build_kernel(kernel, "*fp32,*fp32", target="sm_90").cubin


def check_backward_gets_a_copy(triple_in_place):
    @define
    def triple(x: Tensor) -> Tensor:
        return x * 3

    def backward(ctx, grad):
        triple_in_place(grad)
        return grad

    def gradient():
        x = torch.ones(128, device=DEVICE, requires_grad=True)
        sibling = x * 1  # its backward runs second, on the same upstream gradient
        (triple(x) + sibling).backward(torch.ones_like(x))
        return x.grad.unique().tolist()

    triple.register_autograd(backward)
    assert gradient() == gradient() == [4]
    with natively(triple):
        assert gradient() == [4]


@pytest.mark.usefixtures("only_binaries_are_kept")
def test_a_backward_with_no_ir_writes_a_copy_of_its_gradient(driver):
    if driver:
        driver.executes = True
    kernel = copying_kernel()
    check_backward_gets_a_copy(lambda grad: kernel[(1,)](grad, grad))


@pytest.mark.gpu
def test_a_backward_in_a_worker_partition_writes_a_copy_of_its_gradient():
    check_backward_gets_a_copy(lambda grad: partitioned[(1,)](grad, grad, "worker"))


def test_a_kernel_with_a_pre_run_hook_is_checked_and_runs_its_hook_once():
    kernel, calls = copying_kernel(), []
    kernel.add_pre_run_hook(lambda *args, **kwargs: calls.append(args))

    def launch(x: Tensor) -> None:
        kernel[(1,)](x, x)

    with pytest.raises(RuntimeError, match="writes to argument 'x'"):
        define(launch)(randn(128))
    with pytest.warns(RuntimeWarning, match="pre-run hook"):
        define(launch, mutates_args=["x"])(randn(128))
    assert len(calls) == 1


def test_under_the_interpreter_a_backward_writes_a_copy_of_its_gradient(tmp_path):
    run_script(
        tmp_path,
        """
        import torch
        from helpers import define
        from sample_kernels import affine, launch_affine

        op = define(affine)
        op.register_autograd(lambda ctx, grad: (launch_affine(grad, grad, 2.0), None, None))
        for _ in range(2):
            x = torch.ones(4, requires_grad=True)
            sibling = x * 1
            (op(x) + sibling).backward(torch.ones(4))
            assert x.grad.tolist() == [3] * 4, x.grad
        """,
        TRITON_INTERPRET=1,
    )
