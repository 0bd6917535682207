"""Real kernels, bundled by a process that sees no GPU and run by one that has no Triton."""

import pytest
import torch

from bundles import NO_TRITON, parts_of
from helpers import HAS_GPU, ROOT, run_script

TARGET = "sm_{}{}".format(*torch.cuda.get_device_capability() if HAS_GPU else (9, 0))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("examples") / "ops.tff"
    script = f"""
        import sys, torch, torch_triton_ffi as tff

        sys.path.insert(0, {str(ROOT / "examples")!r})
        import attention, matmul, matmul_tma

        assert not torch.cuda.is_available()

        def meta(*shape, requires_grad=False):
            return torch.empty(shape, dtype=torch.half, device="meta", requires_grad=requires_grad)

        ops = [matmul.matmul, matmul_tma.matmul_tma, attention.Attention, tff.rms_norm]
        for op, kernel in zip(ops, (matmul.matmul_kernel, matmul_tma.matmul_tma_kernel)):
            example = meta(256, 128), meta(128, 512), "relu"
            tff.precompile(op, *example, target={TARGET!r}, config=kernel.configs[1])
        qkv = [meta(2, 3, 128, 16, requires_grad=True) for _ in range(3)]
        tff.precompile(attention.Attention, *qkv, True, target={TARGET!r})
        x, weight = meta(64, 1024, requires_grad=True), meta(1024, requires_grad=True)
        tff.precompile(tff.rms_norm, x, weight, target={TARGET!r})
        tff.save({str(path)!r}, ops)
    """
    run_script(path.parent, script, CUDA_VISIBLE_DEVICES="")
    return path


@pytest.mark.skipif(TARGET != "sm_90", reason="it knows Hopper's launch attributes")
def test_tensor_maps_and_large_shared_memory_are_stored(bundle):
    kernels = {kernel["name"]: kernel["variants"] for kernel in parts_of(bundle)[0]["kernels"]}
    for variant in kernels["matmul_tma_kernel"]:
        assert sum("tensor_map" in parameter for parameter in variant["parameters"]) == 3
        assert variant["shared_bytes"] > 48 * 1024
    assert {"forward_kernel", "query_gradient_kernel", "key_value_gradient_kernel"} < set(kernels)


@pytest.mark.gpu
def test_they_match_pytorch_at_other_sizes(bundle):
    script = f"""
import torch, tvm_ffi, torch_triton_ffi as tff
import torch.nn.functional as F

ops = tff.load({str(bundle)!r})

def check(op, reference, *shapes, extra=(), has_gradient=True):
    ours = [torch.randn(s, device="cuda").half().requires_grad_(has_gradient) for s in shapes]
    exact = [x.detach().double().requires_grad_(has_gradient) for x in ours]
    results = []
    for function, inputs in ((lambda *xs: op(*xs, *extra), ours), (reference, exact)):
        out = function(*inputs)
        grad = torch.linspace(-1, 2, out.numel(), device="cuda").half().to(out.dtype)
        grads = torch.autograd.grad(out, inputs, grad.view(out.shape)) if has_gradient else ()
        results.append([out.double(), *(one.double() for one in grads)])
    for got, expected in zip(*results, strict=True):
        assert (got - expected).norm() < 3e-3 * expected.norm()

module = tvm_ffi.load_module({str(bundle)!r})
with tff.frozen():
    for name, sizes in (("matmul", (256, 128, 512)), ("matmul", (77, 33, 101)),
                        ("matmul_tma", (256, 128, 512)), ("matmul_tma", (1100, 72, 264))):
        for op in (ops[name], lambda *args: torch.from_dlpack(module[name](*args))):
            shapes = sizes[:2], sizes[1:]
            check(op, lambda a, b: (a @ b).relu(), *shapes, extra=["relu"], has_gradient=False)
    causal = lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True)
    for length in (128, 150):
        check(ops["attention"], causal, *[(4, 2, length, 16)] * 3, extra=[True])
    for rows, width in ((64, 1024), (3001, 999)):
        check(tff.rms_norm, lambda x, w: F.rms_norm(x, [width], w, 1e-6), (rows, width), (width,))
"""
    run_script(bundle.parent, NO_TRITON + script)
