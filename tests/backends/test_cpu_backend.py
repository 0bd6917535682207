"""How the CPU back end fits in: dispatch, errors, threads, tuning and its cache."""

import os
import threading

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.language.extra import libdevice

import torch_triton_ffi as tff
from torch_triton_ffi import _native
from torch_triton_ffi._native import build, code_cache
from torch_triton_ffi.backends.cpu import toolchain

from helpers import assert_identical, define, falls_back, natively, run_script, warm_call
from on_cpu import run
from sample_kernels import affine, affine_kernel


def test_built_in_ops_with_gradients_and_compiled():
    x, y = torch.randn(5, 40, requires_grad=True), torch.randn(40, dtype=torch.bfloat16)

    def ours(x):
        return tff.softmax(tff.add(x, y), 0)

    expected, grad = (x + y).softmax(0), torch.randn(5, 40)
    expected = expected, torch.autograd.grad(expected, x, grad)
    torch.autograd.grad(ours(x), x, grad)
    with natively(tff.add, tff.softmax):
        out = ours(x)
        torch.testing.assert_close((out, torch.autograd.grad(out, x, grad)), expected)
    out = torch.compile(ours, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close((out, torch.autograd.grad(out, x, grad)), expected)


def test_a_users_own_cpu_kernel_comes_first():
    op, x = define(affine), torch.ones(3)
    assert warm_call(op, x).tolist() == [2, 2, 2]
    op.register_kernel("cpu", lambda x, factor=2.0, bias=None: x * 7)
    assert op(x).tolist() == [7, 7, 7]


def test_a_backward_formula_may_launch_kernels():
    op, x = define(affine), torch.ones(3, requires_grad=True)
    op.register_autograd(lambda ctx, grad: (affine(grad, 5.0), None, None))
    for grad in (torch.ones(3), torch.nn.Parameter(torch.ones(3))):
        assert torch.autograd.grad(op(x), x, grad)[0].tolist() == [5, 5, 5]


def test_an_op_with_no_tensor_argument():
    @define
    def ones(count: int, device: torch.device) -> Tensor:
        return affine(torch.ones(count, device=device))

    assert warm_call(ones, 3, torch.device("cpu")).tolist() == [2, 2, 2]


def test_outside_an_op_triton_still_refuses_cpu_tensors():
    x = torch.ones(3)
    warm_call(define(affine), x)
    with pytest.raises((RuntimeError, ValueError), match="active drivers|cpu tensor"):
        affine(x)


@pytest.mark.gpu
def test_one_op_serves_both_devices():
    op, x = define(affine), torch.randn(3000)
    for tensor in (x, x.cuda(), x.pin_memory(), x):
        assert_identical(warm_call(op, tensor), tensor * 2)

    @define
    def moves(x: Tensor) -> Tensor:
        return affine(x.cuda())

    with falls_back(moves, "CUDA tensor although its arguments are on the CPU"):
        assert_identical(moves(x), x.cuda() * 2)


def test_the_cuda_path_never_imports_it(tmp_path):
    run_script(
        tmp_path,
        f"""
        import sys, torch
        import torch_triton_ffi as tff
        from helpers import HAS_GPU, randn, warm_call
        from stand_in import StandIn

        if not HAS_GPU:
            (serving := StandIn({str(tmp_path)!r}).serving()).__enter__()
        warm_call(tff.add, randn(3), randn(3))
        assert not [m for m in sys.modules if m.startswith("torch_triton_ffi.backends.cpu")]
        """,
    )


@triton.jit
def _assembly(x):
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def lacking(x, WHAT: tl.constexpr):
    value = tl.load(x + tl.arange(0, 4))
    if WHAT == 1:
        value = _assembly(value)
    if WHAT == 2:
        value = libdevice.erfcinv(value)
    if WHAT == 3:
        value = value.to(tl.float8e5).to(tl.float32)
    tl.store(x + tl.arange(0, 4), value + 1)


@pytest.mark.parametrize(
    "what, name, source",
    [
        (1, "tt.elementwise_inline_asm", "return tl.inline_asm_elementwise"),
        (2, "tt.extern_elementwise of __nv_erfcinvf", "value = libdevice.erfcinv"),
        (3, "tt.fp_to_fp on f8E5M2", "value = value.to"),
    ],
)
@pytest.mark.parametrize("warm", [False, True])
def test_what_it_lacks_is_refused_with_its_name_and_line(what, name, source, warm):
    @define(mutates_args=["x"])
    def op(x: Tensor) -> None:
        lacking[(1,)](x, x.numel() - 4)

    if warm:  # after a first call, the C++ runtime is what asks for the variant
        op(torch.zeros(4))
    x = torch.zeros(4 + what)
    message = (
        rf"test::op_\d+: kernel lacking uses {name},.*\n.*test_cpu_backend.py:\d+: {source}.*\n"
    )
    with pytest.raises(NotImplementedError, match=message + ".*register_kernel"):
        op(x)
    assert not x.any()
    warm_call(op, x[:4])
    assert x[:4].tolist() == [2] * 4


def test_gluon_and_cooperative_grids_are_refused():
    @gluon.jit
    def low_level(x):
        pass

    with pytest.raises(NotImplementedError, match=r"low_level uses Gluon.*\n.*test_cpu_backend.py"):
        run(low_level, torch.ones(4))
    with pytest.raises(NotImplementedError, match="lacking uses launch_cooperative_grid"):
        run(lacking, torch.ones(4), 0, launch_cooperative_grid=True)


def test_a_compile_error_is_tritons_own():
    with pytest.raises(triton.CompilationError, match="power of 2"):
        run(affine_kernel, torch.ones(4), None, torch.ones(4), 1.0, 4, 3)


STEP = tl.constexpr(1)


def test_a_kernel_whose_global_has_changed_is_not_reused(monkeypatch):
    @triton.jit
    def advance(x):
        tl.store(x, tl.load(x) + STEP)

    assert run(advance, torch.zeros(1))[0].item() == 1
    monkeypatch.setitem(globals(), "STEP", tl.constexpr(2))
    with pytest.raises(RuntimeError, match="STEP has changed since kernel advance"):
        run(advance, torch.zeros(1))


def test_device_assert():
    @triton.jit
    def positive(x):
        values = tl.load(x + tl.program_id(0) * 1024 + tl.arange(0, 1024))
        tl.device_assert(values > 0, '"); #loc1 {0} é \\ must be positive')

    @define
    def check(x: Tensor, debug: bool) -> Tensor:
        positive[(x.shape[0],)](x, debug=debug)
        return x.clone()

    good, bad = torch.ones(200, 1024), torch.ones(200, 1024)
    bad[150, 1000] = 0
    message = r"test::check_\d+: .*program \(150, 0, 0\) of kernel positive: "
    message += r'"\); #loc1 \{0\} é \\ must.*\n.*py:\d+'
    for _ in ("cold", "warm"):
        with pytest.raises(RuntimeError, match=message):
            check(bad, True)
        warm_call(check, good, True)
    assert_identical(warm_call(check, bad, False), bad)


@pytest.mark.filterwarnings("ignore:.*runs as Python")
def test_arguments_that_only_python_can_pass():
    @triton.jit
    def mixed(SHAPE: tl.constexpr, pair, half: tl.float16, brain: tl.bfloat16, huge):
        tl.store(pair[0], tl.load(pair[1]) + half + brain.to(tl.float32) + SHAPE[1] + (huge >> 63))

    @define
    def op(x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        mixed[(1,)]((1, 2), (out, x), 0.5, -0.25, 2**63)
        return out

    assert op(torch.ones(1)).item() == 4.25


def test_large_grids_use_torchs_threads_and_small_ones_the_callers():
    @triton.jit
    def meet(arrived, seen, WORK: tl.constexpr):
        tl.atomic_add(arrived, 1)
        spins = 0
        while (tl.atomic_add(arrived, 0) < 2) & (spins < 50_000_000):
            spins += 1
        tl.store(seen + tl.program_id(0) * WORK + tl.arange(0, WORK), tl.atomic_add(arrived, 0))

    def first_program_saw_the_second(work, threads):
        previous = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            seen = torch.zeros(2 * work, dtype=torch.int32)
            results = run(meet, seen[:1], seen, work, grid=(2,), compare_with_gpu=False)
        finally:
            torch.set_num_threads(previous)
        return results[1][0].item() == 2

    assert first_program_saw_the_second(2**16, threads=2)
    assert not first_program_saw_the_second(2**16, threads=1)
    assert not first_program_saw_the_second(16, threads=2)


def test_threads_share_a_kernel_but_no_blocks():
    inputs, results = torch.randn(6, 300, 200), {}
    expected = [warm_call(tff.softmax, x) for x in inputs]

    def work(i):
        results[i] = all(torch.equal(tff.softmax(inputs[i]), expected[i]) for _ in range(50))

    threads = [threading.Thread(target=work, args=(i,)) for i in range(6)]
    with natively(tff.softmax):
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    assert results == dict.fromkeys(range(6), True)


def test_autotuning_is_done_on_the_cpu_and_kept_apart():
    @triton.autotune(
        [triton.Config({"BLOCK": b}) for b in (64, 1024)], ["n"], reset_to_zero=["total"]
    )
    @triton.jit
    def add_up(x, total, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(total, tl.sum(tl.load(x + i, mask=i < n, other=0)))

    grids = []

    @define
    def op(x: Tensor) -> Tensor:
        total, n = x.new_zeros(()), x.numel()
        add_up[lambda meta: grids.append(1) or (triton.cdiv(n, meta["BLOCK"]),)](x, total, n)
        return total

    assert op(torch.ones(5000)).item() == 5000
    assert len(grids) > 4 and not add_up.cache and add_up.best_config in add_up.configs
    with natively(op):
        assert op(torch.ones(5000)).item() == 5000


def test_threads_that_tune_together_restore_their_own_values():
    configs = [triton.Config({"BLOCK": block}) for block in (4, 8)]

    @triton.autotune(configs, ["key"], restore_value=["x"])
    @triton.jit
    def increment(x, key, BLOCK: tl.constexpr):
        tl.store(x, tl.load(x) + 1)

    @define(mutates_args=["x"])
    def op(x: Tensor, key: int) -> None:
        increment[(1,)](x, key)

    values = [torch.tensor([10.0 * i]) for i in range(4)]
    threads = [threading.Thread(target=op, args=(x, i + 2)) for i, x in enumerate(values)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert torch.cat(values).tolist() == [1, 11, 21, 31]


def test_the_first_thread_to_trace_may_exit(tmp_path):
    run_script(
        tmp_path,
        """
        import threading, time, torch
        import torch_triton_ffi as tff

        thread = threading.Thread(target=tff.add, args=[torch.ones(2)] * 2)
        thread.start()
        thread.join()
        time.sleep(0.2)  # the thread's local storage is destroyed only after join() returns
        assert tff.add(torch.ones(2, 2), torch.ones(2, 2)).sum() == 8
        assert tff.stats(tff.add).traces == 2
        """,
    )


class TestCache:
    SOURCE = 'extern "C" int answer() { return 42; }'

    @pytest.fixture(autouse=True)
    def compiles(self, tmp_path, monkeypatch):
        _native.bridge()
        commands, run = [], build.run
        monkeypatch.setenv("TFF_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(build, "run", lambda command: commands.append(command) or run(command))
        return lambda: sum("-shared" in command for command in commands)

    def test_it_is_keyed_by_source_compiler_and_cpu(self, compiles, monkeypatch):
        assert [toolchain.load(self.SOURCE).answer() for _ in range(2)] == [42, 42]
        assert compiles() == 1
        assert toolchain.load(self.SOURCE.replace("42", "43")).answer() == 43
        monkeypatch.setenv("CXXFLAGS", "-DOTHER")
        toolchain.load(self.SOURCE)
        assert compiles() == 3
        macros = code_cache.predefined_macros(
            (*build.compiler(), *toolchain._FLAGS, "-march=native")
        )
        assert "__VERSION__" in macros
        assert "__AVX2__" in macros or "AVX" not in torch.backends.cpu.get_cpu_capability()
        monkeypatch.setattr(code_cache, "predefined_macros", lambda _: macros + "#define __NEW__ 1")
        toolchain.load(self.SOURCE)
        assert compiles() == 4

    def test_a_damaged_file_is_built_again(self, compiles, tmp_path):
        toolchain.load(self.SOURCE)
        (path,) = (tmp_path / "cpu").iterdir()
        data = path.read_bytes()
        path.unlink()
        path.write_bytes(data[:2000])
        assert toolchain.load(self.SOURCE).answer() == 42
        assert compiles() == 2 and path.stat().st_size == len(data)

    def test_an_unwritable_cache_is_done_without(self, tmp_path):
        (tmp_path / "cpu").write_text("not a folder")
        assert toolchain.load(self.SOURCE).answer() == 42
        assert os.listdir(tmp_path) == ["cpu"]

    def test_without_a_compiler_the_error_says_so_and_the_op_recovers(self, monkeypatch):
        @define
        def op(x: Tensor) -> Tensor:
            out = torch.empty_like(x)
            affine_kernel[(1,)](x, None, out, 2.0, 3, BLOCK=8)
            return out

        with monkeypatch.context() as patch:
            patch.setenv("CXX", "no-such-compiler")
            with pytest.raises(RuntimeError, match=r"test::op.*affine_kernel.*Install g\+\+"):
                op(torch.ones(3))
        assert warm_call(op, torch.ones(3)).tolist() == [2, 2, 2]
