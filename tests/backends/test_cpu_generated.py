"""Seeded random kernels, compared with the same program in NumPy.

Each kernel loads tiles through random layouts and masks, combines them, and stores the result
through another random layout.
"""

import importlib.util
import os
import random
import textwrap

import numpy as np
import pytest
import torch

from on_cpu import run

SEEDS = int(os.environ.get("TFF_TEST_SEEDS", "40"))
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint32"]
FLOATS = ["float16", "float32", "float64"]
MEMORY, MIDDLE = 8192, 4096

# Triton's spelling, then NumPy's. `a`, `b` and `c` are earlier tiles of one type.
ANY_TYPE = [
    *((f"{{a}} {sign} {{b}}",) * 2 for sign in "+-*"),
    ("tl.where({a} < {b}, {c}, {a})", "np.where({a} < {b}, {c}, {a})"),
    ("tl.maximum({a}, {b})", "np.maximum({a}, {b})"),
    ("{b} - tl.max({a}, {axis}, keep_dims=True).to(T)", "{b} - {a}.max({axis}, keepdims=True)"),
    ("tl.trans({a}).reshape(R, C)", "{a}.T.reshape(R, C)"),
    ("tl.where(r + c < n, {a}, {b})", "np.where(r + c < n, {a}, {b})"),
    ("({a} > {b}).to(T) + {c}", "({a} > {b}).astype(T) + {c}"),
]
INTEGER_ONLY = [
    *((f"{{a}} {sign} {{b}}",) * 2 for sign in "&|^"),
    ("{a} >> 3", "{a} >> 3"),
    ("{a}.to(tl.{other}).to(T)", "{a}.astype('{other}').astype(T)"),
    ("{a} + (r * n - c).to(T)", "{a} + (r * n - c).astype(T)"),
    ("{b} + tl.sum({a}, {axis}, keep_dims=True)", "{b} + {a}.sum({axis}, T, keepdims=True)"),
    ("tl.cumsum({a}, {axis})", "{a}.cumsum({axis}, T)"),
]
FLOAT_ONLY = [
    ("tl.abs({a}) * 0.5", "np.abs({a}) * T(0.5)"),
    ("{a}.to(tl.float16)", "{a}.astype('float16')"),
    ("{a}.to(tl.int32)", "{a}.astype('int32')"),
]


class Program:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.dtype = rng.choice(INTEGERS + FLOATS)
        self.shape = rng.choice([(1, 64), (1, 256), (4, 16), (16, 2), (32, 1), (8, 8), (4, 64)])
        self.triton, self.numpy, self.tiles = [], [], []
        for _ in range(rng.randint(2, 3)):
            offsets, mask = self._offsets(rng.choice), self._mask()
            self._assign(
                f"tl.load(x + {offsets}, mask={mask}, other=3)",
                f"np.where({mask}, x[{offsets}], 3)",
            )
        for _ in range(rng.randint(2, 8)):
            if rng.random() < 0.2:
                self._nest()
            else:
                self._assign(*self._expression())
            if rng.random() < 0.2:
                self._store()
        self._store()

    def _both(self, line):
        self.triton.append(line)
        self.numpy.append(line)

    def _offsets(self, choose):
        row = choose(["r * C", "r * (C + n)", "(r ^ 1) * C", "r * 0"])
        column = choose(["c", "c", "c * 2", "-c", "(c + n) % C", "c * 0"])
        return f"({MIDDLE} + {self.rng.choice(['0', 'n', '-3'])} + {row} + {column})"

    def _mask(self):
        parts = ["c < n", "c + r <= n", "n > 2 * c", "c >= 2", "r < n - 3", "c % 3 != 1", "n > 9"]
        parts += ["r * C + c < n * 5", "n - c > 0", "c - n < 0", "c >= 0"]
        chosen = self.rng.sample(parts, self.rng.randint(1, 2))
        joined = self.rng.choice("&&&|").join(f"({part})" for part in chosen)
        return f"({joined}) & (r + c >= 0)"

    def _expression(self):
        rng = self.rng
        forms = rng.choice(ANY_TYPE + (FLOAT_ONLY if self.dtype in FLOATS else INTEGER_ONLY))
        names = dict(zip("abc", rng.choices(self.tiles[-4:], k=3), strict=True))
        return [
            form.format(axis=axis, other=other, **names)
            for axis, other in [(rng.randrange(2), rng.choice(INTEGERS))]
            for form in forms
        ]

    def _assign(self, triton, numpy, name=None, indent=""):
        if name is None:
            self.tiles.append(name := f"v{len(self.tiles)}")
        if self.dtype in FLOATS:  # kept small, so that nothing overflows
            triton = f"tl.minimum(tl.maximum(({triton}).to(T), -99), 99)"
            numpy = f"np.clip(({numpy}).astype(T), -99, 99)"
        self.triton.append(f"{indent}{name} = ({triton}).to(T)")
        self.numpy.append(f"{indent}{name} = ({numpy}).astype(T)")

    def _nest(self):
        self._both(self.rng.choice(["for _ in range(n % 4):", "if n % 2 == 0:"]))
        for name in self.rng.sample(self.tiles[-3:], 2):
            self._assign(*self._expression(), name, "    ")

    def _store(self):
        """Each store writes a region of its own, and writes no address twice."""
        region = f"{len(self.triton)} * {MEMORY} + "
        offsets = region + self._offsets(
            lambda choices: (
                self.rng.choice(choices[:-1]).replace("* C", "* 2 * C").replace("(C +", "(2 * C +")
            )
        )
        mask, tile = self._mask(), self.tiles[-1]
        self.triton.append(f"tl.store(out + {offsets}, {tile}, mask={mask})")
        self.numpy.append(f"out[({offsets})[{mask}]] = {tile}[{mask}]")

    def kernel(self, folder):
        rows, columns = self.shape
        header = [
            f"R: tl.constexpr = {rows}",
            f"C: tl.constexpr = {columns}",
            f"T: tl.constexpr = tl.{self.dtype}",
            "r, c = tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]",
        ]
        body = textwrap.indent("\n".join(header + self.triton), "    ")
        imports = "import triton\nimport triton.language as tl\n"
        path = folder / "generated.py"
        path.write_text(
            f"{imports}@triton.jit(do_not_specialize=['n'])\ndef f(x, out, n):\n{body}\n"
        )
        spec = importlib.util.spec_from_file_location("generated", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.f

    def expected(self, x, out, n):
        rows, columns = self.shape
        r, c = np.ogrid[:rows, :columns]
        names = {"R": rows, "C": columns, "T": np.dtype(self.dtype).type, "r": r, "c": c}
        exec("\n".join(self.numpy), names | {"np": np, "x": x, "out": out, "n": n})
        return out


@pytest.mark.parametrize("seed", range(SEEDS))
def test_generated_kernels_match_numpy(seed, tmp_path):
    program, rng = Program(seed), np.random.default_rng(seed)
    kernel = program.kernel(tmp_path)
    if program.dtype in FLOATS:
        x = (rng.standard_normal(MEMORY) * 3).astype(program.dtype)
    else:
        x = rng.integers(-(2**62), 2**62, MEMORY).astype(program.dtype)
    out = np.ones(MEMORY * len(program.triton), program.dtype)
    for n in (0, 7, 18, 45):
        tensors = map(torch.from_numpy, (x, out))
        actual = run(kernel, *tensors, n, enable_fp_fusion=False)[1].numpy()
        np.testing.assert_array_equal(actual, program.expected(x, out.copy(), n), kernel.src)
