"""The examples that reach kernels by other routes than a Python host function."""

import importlib
import sys

import pytest
import torch

import torch_triton_ffi as tff

from helpers import ROOT, assert_identical, natively, randn

sys.path[:0] = [str(ROOT / "examples"), str(ROOT / "examples/cpp")]


def output_of(name, capsys, *arguments):
    example = importlib.import_module(name)
    example.main(*arguments)
    return example, capsys.readouterr().out


def test_the_compatible_add_compiles_once_for_all_its_variants(capsys):
    example, output = output_of("add", capsys)
    assert output.count("matches PyTorch") == 4
    assert tff.stats(example.add).compiles <= 1
    assert tff.stats(example.sum_kernel).native_calls == 4
    with pytest.raises(ValueError, match="(?s)add: .*two contiguous tensors"):
        example.add(randn(4), randn(5))


def test_the_compatible_softmax(capsys):
    example, output = output_of("softmax", capsys)
    assert output.count("matches PyTorch") == 3
    assert tff.stats(example._rows_kernel).native_calls == 1


def test_the_typed_add_is_a_native_op(capsys):
    example, output = output_of("typed_add", capsys)
    assert "matches PyTorch" in output
    x = randn(32)
    with natively(example.typed_add, example.sum_kernel):
        assert_identical(torch.ops.examples.typed_add(x, x), x * 2)


def test_the_explicit_signature(capsys):
    output = output_of("explicit_signature", capsys)[1]
    assert "lines of PTX" in output and "matches PyTorch" in output


def test_numpy_add_prints_a_table_and_a_plot(capsys, tmp_path):
    plot = tmp_path / "add.png"
    example, output = output_of("numpy_add", capsys, ["--largest", "14", "--plot", str(plot)])
    assert [line.split()[0] for line in output.splitlines()[2:]] == ["2^12", "2^13", "2^14"]
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert tff.stats(example.sum_kernel).native_calls == 3 * 15


def test_the_tiled_add_is_native_in_each_dtype(capsys):
    example, output = output_of("tiled_add", capsys)
    for add in [example.triton_add, *[example.tilelang_add] * example.can_run_tilelang()]:
        assert output.count(f"{add.__name__}, ") == tff.stats(add).native_calls == 4
