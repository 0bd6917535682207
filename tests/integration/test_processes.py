"""What a fresh process sees."""

import json

import pytest

from torch_triton_ffi._native.build import cache_dir

from helpers import CHECKOUT_PATH, HAS_GPU, run_python, run_script


def test_the_interpreter_runs_the_python_function_on_every_call(tmp_path):
    run_script(
        tmp_path,
        """
        import torch
        import torch_triton_ffi as tff
        from helpers import DEVICE, define
        from sample_kernels import affine

        seen = []

        @define(strict=True)
        def debugged(x: torch.Tensor) -> torch.Tensor:
            seen.append(x[0].item())
            return affine(x)

        for device in ("cpu", DEVICE):
            x = torch.randn(5, device=device)
            assert torch.equal(debugged(x), x * 2)
            torch.testing.assert_close(tff.softmax(tff.add(x, x)), (x + x).softmax(0))
        assert len(seen) == 2 and tff.stats(debugged).native_calls == 0
        text = tff.explain(tff.add, x, x)
        assert "TRITON_INTERPRET=1" in text and "add_flat[" in text, text
        """,
        TRITON_INTERPRET=1,
    )


def test_the_interpreter_takes_arrays_through_tff_jit(tmp_path):
    run_script(
        tmp_path,
        """
        import numpy, pytest, triton
        import torch_triton_ffi as tff
        from sample_kernels import affine_kernel

        kernels = [
            triton.heuristics({"BLOCK": lambda _: 8})(affine_kernel),
            triton.autotune([triton.Config({"BLOCK": 8})], key=["count"])(affine_kernel),
            affine_kernel,
        ]
        x = numpy.arange(5, dtype=numpy.float32)
        x.flags.writeable = False
        for kernel in kernels:
            launch = tff.jit(kernel)[(1,)]
            block = {"BLOCK": 8} if kernel is affine_kernel else {}
            out = numpy.zeros_like(x)
            launch(x, None, out, numpy.float32(2), 5, **block)
            assert out.tolist() == [0, 2, 4, 6, 8]
            with pytest.raises(ValueError, match="affine_kernel writes through 'out' to a read"):
                launch(out, None, x, 1.0, 5, **block)
            assert x.tolist() == [0, 1, 2, 3, 4]
        """,
        TRITON_INTERPRET=1,
    )


def test_importing_builds_nothing_and_touches_neither_cuda_nor_triton(tmp_path):
    run_script(
        tmp_path,
        """
        import sys, torch
        import torch_triton_ffi

        assert not {"triton", "sympy"} & sys.modules.keys()
        assert torch.ops.tff.add(*[torch.empty(3, device="meta")] * 2).shape == (3,)
        assert not torch.cuda.is_initialized()
        """,
        TFF_CACHE_DIR=tmp_path / "cache",
    )
    assert not (tmp_path / "cache").exists()


_FIRST_USE = """
    import os, warnings
    import torch
    import torch_triton_ffi as tff
    from helpers import CHECKOUT_PATH, HAS_GPU, randn
    from stand_in import StandIn

    if not HAS_GPU:
        (serving := StandIn(os.environ["FOLDER"]).serving()).__enter__()
    x = randn(5)
    os.environ["TFF_CACHE_DIR"] = os.environ["LATER_CACHE"]
    with warnings.catch_warnings(record=True) as caught:
        for _ in range(3):
            assert torch.equal(tff.add(x, x), x * 2)
    print(tff.stats(tff.add).native_calls, [str(warning.message) for warning in caught])
"""


def test_ops_defined_before_the_build_go_native_on_first_use(tmp_path):
    done = run_script(
        tmp_path, _FIRST_USE, FOLDER=tmp_path, TFF_CACHE_DIR=tmp_path, LATER_CACHE=cache_dir()
    )
    assert done.stdout.startswith("2 ") and "runs as Python" not in done.stdout


def test_without_a_compiler_ops_run_as_python_and_say_so(tmp_path):
    setting = {"TFF_CACHE_DIR": tmp_path, "CXX": "no-such-compiler"}
    done = run_script(tmp_path, _FIRST_USE, FOLDER=tmp_path, LATER_CACHE=tmp_path, **setting)
    assert done.stdout.startswith("0 ") and done.stdout.count("Install g++") == 1
    failed = run_python("-m", "torch_triton_ffi", "build", succeeds=False, **setting)
    assert "'no-such-compiler' was not found" in failed.stderr and "Traceback" not in failed.stderr


def test_info_reports_the_state_of_the_build(tmp_path):
    unbuilt = run_python("-m", "torch_triton_ffi", "info", TFF_CACHE_DIR=tmp_path).stdout
    assert unbuilt.count("not built") == 2
    assert all(
        f"\n{name}" in unbuilt for name in ("torch: 2.", "triton: 3.", "apache-tvm-ffi: ", "cuda:")
    )
    assert run_python("-m", "torch_triton_ffi", "info").stdout.count(".so\n") == 2


def test_the_demo():
    output = run_python("examples/demo.py", PYTHONPATH=CHECKOUT_PATH).stdout
    assert output.count("matches PyTorch") == 4
    assert "scale_kernel[" in output and ("plain Triton" in output) == HAS_GPU
    assert "native_calls=" in output and "native_calls=0" not in output


@pytest.mark.gpu
def test_the_benchmarks_write_ratios(tmp_path):
    run_python("benchmarks/run.py", "--json", tmp_path / "out.json", PYTHONPATH=CHECKOUT_PATH)
    tables = json.loads((tmp_path / "out.json").read_text())["results"].values()
    add = next(table for table in tables if "plain Triton" in table)
    assert add["tff.add"]["ratio"] == add["tff.add"]["value"] / add["torch.add"]["value"]
