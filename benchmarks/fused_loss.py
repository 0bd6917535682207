"""Measures the GPU time and the memory of `tff.linear_cross_entropy` beside Inductor's."""

import functools
import gc
import os

import torch

import turns
from op_peers import Memory, arguments, implementations
from ops import TURNS, gpu_time, round_trip

NAME = "linear_cross_entropy"
# The rows and the classes.
SHAPES = ((8192, 16384), (8192, 32768), (8192, 131072), (16384, 32768), (512, 65536))
VARIANTS = ("ours", "Inductor")


def prepare(rows: int, classes: int) -> turns.Samplers:
    memory, samplers = Memory(), {}
    args = arguments(NAME, rows, classes, memory)
    leaves, functions = args[:2], implementations(NAME, classes)
    refill = functools.partial(memory.refill, leaves)
    refill()
    for variant in VARIANTS:
        call = functools.partial(round_trip, functions[variant], args, leaves, [None])
        call()
        gc.collect()  # Otherwise `held` could count tensors that the first call left as garbage.
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        peak = (torch.cuda.max_memory_allocated() - held) / 2**20
        samplers[rows, classes, variant, "µs"] = functools.partial(gpu_time, call, refill, 1)
        samplers[rows, classes, variant, "MiB"] = functools.partial(float, peak)
    return samplers


def main() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The processes fill the cores already.
    figures = turns.medians(prepare, SHAPES, TURNS)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for shape in SHAPES:
        ours, theirs = (figures[(*shape, variant, "µs")] for variant in VARIANTS)
        peaks = " beside ".join(f"{figures[(*shape, variant, 'MiB')]:.0f}" for variant in VARIANTS)
        print(f"{shape}: {theirs / ours:.2f} x Inductor's throughput, in {peaks} MiB")


if __name__ == "__main__":
    main()
