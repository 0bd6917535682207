"""Many threads call ops over changing shapes, dtypes, streams and globals. Memory must stay flat.

`make soak` makes 10 million calls. A sample of them is checked against plain PyTorch.
"""

import argparse
import concurrent.futures
import contextlib
import gc
import os
import random
import sys
import threading
import time
from pathlib import Path

import torch

import torch_triton_ffi as tff

from helpers import DEVICE, HAS_GPU, packet
from sample_kernels import affine, differentiable_affine

THREADS = 8
ROUNDS = 10
# The allocators' pools may still be settling. A leak of a byte a call exceeds it in a full soak.
SLACK_BYTES = 4 * 2**20

op, launcher = differentiable_affine(), tff.launcher(affine)
captured = tff.launcher(lambda x, factor: affine(x.neg(), factor) - x, graphs=True)
settings = {"factor": 0.5, "negates": False}
settings_lock = threading.Lock()


@tff.launcher
def scheduled(x):
    return affine(x.neg() if settings["negates"] else x, settings["factor"])


def _after_changing_state(x, factor):
    """Other threads go on with their calls while this one changes a number and a flag."""
    with settings_lock:
        settings.update(factor=factor, negates=factor < 0)
        return scheduled(x)


def _corner(x):
    """Eight elements, which may be misaligned. Only a function with few sizes is captured."""
    return x.as_strided((8,), (1,))


def _gradient(x, factor):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(op(x, factor), x, x)[0]


# Each with the number of our calls in it, and what it should give.
ROUTES = [
    (1, op, lambda x, factor: x * factor),
    (1, packet(op), lambda x, factor: x * factor),
    (1, launcher, lambda x, factor: x * factor),
    (1, lambda x, _: tff.add(x, x[:1]), lambda x, _: x + x[:1]),
    (1, lambda x, _: tff.softmax(x), lambda x, _: x.softmax(-1)),
    (1, lambda x, f: captured(_corner(x), f), lambda x, f: -_corner(x) * f - _corner(x)),
    (1, _after_changing_state, lambda x, factor: x * abs(factor)),
    (2, _gradient, lambda x, factor: x * factor),
]
COUNTED = (op, launcher, captured, scheduled, tff.add, tff.softmax)


def views_for(seed, dtypes):
    """Of many sizes, aligned or not, and some transposed."""
    choose, views = random.Random(seed), []
    for dtype in dtypes:
        memory = torch.randn(2048, device=DEVICE).to(dtype)
        for _ in range(100):
            rows, width, start = (
                choose.randint(17, 32),
                choose.randint(17, 32),
                choose.choice((0, 1)),
            )
            view = memory[start : start + rows * width].view(rows, width)
            views.append(view.t() if choose.random() < 0.2 else view)
    return views


def work(seed, views, streams, calls, check_one_in):
    """Gives how many calls it made, and how many it checked."""
    choose, made, checked = random.Random(seed), 0, 0
    while made < calls:
        with torch.cuda.stream(choose.choice(streams)) if streams else contextlib.nullcontext():
            for _ in range(50):
                count, call, reference = choose.choice(ROUTES)
                x, factor = choose.choice(views), choose.randrange(-64, 64) / 8
                out = call(x, factor)
                made += count
                if choose.randrange(check_one_in) == 0:
                    torch.testing.assert_close(out, reference(x, factor))
                    checked += 1
    return made, checked


def memory():
    """Bytes in use on the host, and on the GPU."""
    gc.collect()
    if HAS_GPU:
        torch.cuda.synchronize()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, torch.cuda.memory_allocated() if HAS_GPU else 0


def total(counter):
    return sum(tff.stats(fn)[counter] for fn in COUNTED)


def soak(calls, dtypes, check_one_in=1000, report=print):
    """Raises for a wrong result or a call in Python. Gives the growth on the host and the GPU."""
    views = [views_for(seed, dtypes) for seed in range(THREADS)]
    streams = [torch.cuda.Stream() for _ in range(3 * HAS_GPU)]
    for x in (view for own in views for view in own):
        for factor in (1.0, -1.5, 3.0, -2.5, 2.0):
            for _, call, _ in ROUTES:
                call(x, factor)
    memory()  # other streams are about to read the views
    in_python, natively, each = (
        total("python_calls"),
        total("native_calls"),
        calls // ROUNDS // THREADS,
    )
    made, checked, usage, start = 0, 0, [], time.monotonic()
    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        for turn in range(ROUNDS):
            jobs = [
                pool.submit(work, turn * THREADS + i, own, streams, each, check_one_in)
                for i, own in enumerate(views)
            ]
            counts = [job.result() for job in jobs]
            made += sum(count for count, _ in counts)
            checked += sum(count for _, count in counts)
            usage.append(memory())
            report(
                f"{made:>10,} calls, {checked:,} checked, {time.monotonic() - start:.0f} s; KiB on "
                f"the host {usage[-1][0] // 1024:,}, on the GPU {usage[-1][1] // 1024:,}"
            )
    assert checked > 0
    report(f"{total('graph_calls'):,} calls used a graph")
    assert not HAS_GPU or all(tff.stats(fn).graph_calls for fn in COUNTED)
    counted = total("python_calls") - in_python, total("native_calls") - natively
    assert counted == (0, made), [(fn, tff.stats(fn)) for fn in COUNTED]
    return [last - first for first, last in zip(usage[0], usage[-1], strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000_000)
    host, gpu = soak(parser.parse_args().calls, (torch.float32, torch.float16, torch.bfloat16))
    print(f"Growth since the first round: {host // 1024} KiB on the host, {gpu // 1024} on the GPU")
    sys.exit(host > SLACK_BYTES or gpu > 0)
