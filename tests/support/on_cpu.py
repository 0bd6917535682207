"""Runs a kernel on the CPU back end, and holds it against the GPU where there is one."""

import torch
from torch import Tensor

from helpers import HAS_GPU, assert_identical, define, natively


def run(kernel, *args, grid=(1,), compare_with_gpu=True, **options):
    """The tensors among `args`, as a native launch on copies of them leaves them."""

    @define(mutates_args=["tensors"])
    def launch(tensors: list[Tensor]) -> None:
        copies = iter(tensors)
        kernel[grid](*(next(copies) if torch.is_tensor(arg) else arg for arg in args), **options)

    def after_launch(device):
        tensors = [arg.to(device, copy=True) for arg in args if torch.is_tensor(arg)]
        launch(tensors)
        return [tensor.cpu() for tensor in tensors]

    from_python = after_launch("cpu")
    with natively(launch):
        results = after_launch("cpu")
    assert_identical(results, from_python)
    if HAS_GPU and compare_with_gpu:
        # Exact for integers.
        torch.testing.assert_close(results, after_launch("cuda"), equal_nan=True)
    return results
