"""Generated host functions of ints and floats, called both as plans and as Python.

`make fuzz` runs this file, which makes 10 million calls. test_generated_numbers.py makes a few.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import math
import multiprocessing
import random
import struct
import warnings

import torch
import triton

import torch_triton_ffi as tff

INT_OPERATORS = ["+", "-", "*", "//", "%", "&", "|", "^"]
COMPARISONS = ["==", "!=", "<", "<=", ">", ">="]
# In these, m and n are ints, f and g floats, and p and q bools. Shifts and powers get small
# operands of both signs, or Python would spend its time on huge numbers.
INTS = [
    *(f"({{m}} {operator} {{n}})" for operator in INT_OPERATORS * 2),
    *("({m} << {n} % 9 - 1)", "({m} >> {n} % 9 - 1)", "({m} >> 70)", "({m} ** ({n} % 4))"),
    *("-{m}", "+{m}", "~{m}", "abs({m})", "divmod({m}, {n})[0]", "divmod({m}, {n})[1]"),
    *("min({m}, {n})", "max({m}, {n})", "max({m}, 0)", "torch.sym_max({m}, {n})"),
    *("torch.sym_min({m}, {n})", "triton.cdiv({m}, {n})", "triton.next_power_of_2({m})"),
    *("({m} * {n} // {n})", "({m} // 2 // -3)", "({m} & ~3)", "({m} | -8)"),
    *("({m} if {p} else {n})", "({p} + {q})", "({p} * {m})", "-{p}", "({m} & {p})"),
    *("math.floor({f})", "math.ceil({f})", "math.trunc({f})"),
    *("x[{m} :].shape[0]", "x[: {m}, :: {n}].numel()", "x.new_empty({m} % 20 - 2).shape[0]"),
]
FLOATS = [
    *(f"({{f}} {operator} {{g}})" for operator in "+-*/"),
    *(f"({{m}} {operator} {{f}})" for operator in "+-*/"),
    *("({m} / {n})", "({f} / {m})", "({f} ** ({m} % 5 - 2))", "(abs({f}) ** {g})", "-{f}", "+{f}"),
    *("abs({f})", "min({f}, {g})", "max({f}, {g})", "({f} if {p} else {g})", "({p} * {f})"),
    *("torch.sym_float({m})", "({m} ** -({n} % 2 + 1))"),
]
BOOLS = [
    *(f"({{m}} {comparison} {{n}})" for comparison in COMPARISONS),
    *(f"({{m}} {comparison} 0)" for comparison in COMPARISONS),
    *(f"({{f}} {comparison} {{g}})" for comparison in COMPARISONS),
    *("({m} < {f})", "({f} == {m})", "({p} & {q})", "({p} | {q})", "({p} ^ {q})", "({p} == {q})"),
    *("(not {p})", "({p} and {q})", "bool({m})", "bool({f})", "({p} is True)"),
]
# These tie a plan to one value, so they are rare.
PINNING = {
    "m": ["round({f})", "int({f})", "({m}).bit_length()", "pow({m}, 2, {n})", "len(str({m}))"],
    "f": ["({f} // {g})", "({f} % {g})", "({m} // {f})", "round({f}, 1)", "math.sqrt({f})"],
    "p": ["({m} in {{0, 4}})", "math.isnan({f})", "({f}).is_integer()"],
}
TEMPLATES = {"m": INTS, "f": FLOATS, "p": BOOLS}
ERRORS = ["ZeroDivisionError", "ValueError", "ArithmeticError", "Exception"]
# Each runs `{body}`, which assigns `{name}` and may raise.
HANDLERS = [
    "try:\n    {body}\nexcept {error}:\n    {name} = {other}",
    "try:\n    {body}\nexcept {error} as error:\n    raise KeyError('caught') from error",
    "{name} = {other}\nwith contextlib.suppress({error}):\n    {body}",
    "with torch.no_grad():\n    {body}",
    "try:\n    {body}\nfinally:\n    total.add_(1)",
]
# These fail in a step of the plan, depending on the data in `index`, where no guard can tell.
RISKY_STEPS = [
    "total.add_(x[:, 0].index_select(0, index).sum())",
    "try:\n    total.add_(x.index_select(0, index).sum())\nexcept IndexError:\n    total.neg_()",
    "total.add_(2)\ntry:\n    x.index_select(0, index)\nfinally:\n    total.sub_(2)",
    "with contextlib.suppress(IndexError):\n    total.add_(x.index_select(0, index).sum())",
    "with torch.no_grad():\n    total.add_(x.index_select(0, index).sum())",
]
INT_ARGUMENTS = [*range(-9, 10)] * 8 + [64, -64, 2**31, -(2**31), 2**53 + 1, 2**63 - 1, -(2**63)]
FLOAT_ARGUMENTS = [n / 4 for n in range(-11, 12)] * 4 + [0.1, -0.0, 1e300, 1e-320]
FLOAT_ARGUMENTS += [math.inf, -math.inf, math.nan]


def generate(rng):
    names = {"m": ["rows", "width", "(rows - width)", "j", "k"], "f": ["u", "v"], "p": ["(j < k)"]}
    lines = ["rows, width = x.shape"]

    def operand(kind):
        if kind == "m" and rng.random() < 0.25:
            return f"({rng.randint(-8, 8)})"
        return rng.choice(names[kind] + names[kind][-2:] * 2)

    for step in range(rng.randrange(3, 8)):
        kind = rng.choices("mfp", [5, 2, 3])[0]
        template = rng.choice(PINNING[kind] if rng.random() < 0.015 else TEMPLATES[kind])
        operands = {key: operand(of) for key, of in zip("mnfgpq", "mmffpp", strict=True)}
        line = f"v{step} = {template.format(**operands)}"
        if rng.random() < 0.12:
            fields = {"name": f"v{step}", "other": operand(kind), "error": rng.choice(ERRORS)}
            line = rng.choice(HANDLERS).format(body=line, **fields)
        lines += line.split("\n")
        names[kind].append(f"v{step}")
        if rng.random() < 0.02:
            lines += rng.choice(RISKY_STEPS).split("\n")
    # A result that is left out must still raise what Python raises.
    results = [f"v{n}" for n in range(step) if rng.random() < 0.8] + [f"v{step}"]
    lines.append(f"return [{', '.join(results)}]")
    return "\n    ".join(["def host(x, index, total, j, k, u, v):", *lines])


def exactly(number):
    """A value that tells 1 from True and 1.0, and 0.0 from -0.0."""
    if isinstance(number, float):
        return "nan" if math.isnan(number) else struct.pack("d", number)
    return type(number), number


def outcome(function, x, index, numbers):
    total = torch.zeros(())
    try:
        result = [exactly(number) for number in function(x, index, total, *numbers)]
    except Exception as error:
        result = type(error)
    return result, total.item()


def compare(source, rng, calls):
    """Calls the function in `source` both ways. Raises AssertionError at the first difference."""
    scope = {"contextlib": contextlib, "math": math, "torch": torch, "triton": triton}
    exec(source, scope)
    host, launcher = scope["host"], tff.launcher(scope["host"])
    tensors = [torch.ones(rows, width) for rows in range(2, 13) for width in range(2, 13)]
    indices = [torch.tensor([0, 1])] * 3 + [torch.tensor([0, 99])]
    raised = 0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*runs as Python|Truncating the start/stop/step")
        for _ in range(calls):
            x, index = rng.choice(tensors), rng.choice(indices)
            numbers = rng.choices(INT_ARGUMENTS, k=2) + rng.choices(FLOAT_ARGUMENTS, k=2)
            ours, python = (outcome(each, x, index, numbers) for each in (launcher, host))
            assert ours == python, f"{source}\n{x.shape}, {index}, {numbers}: {ours} != {python}"
            raised += isinstance(python[0], type)
    return collections.Counter(calls=calls, native=tff.stats(launcher).native_calls, raised=raised)


def compare_seed(seed, calls):
    rng = random.Random(seed)
    return compare(generate(rng), rng, calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--functions", type=int, default=2500)
    parser.add_argument("--calls", type=int, default=4000, help="of each function")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.functions)
    totals, failures = collections.Counter(), 0
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(options.processes, context) as pool:
        runs = [pool.submit(compare_seed, seed, options.calls) for seed in seeds]
        for seed, run in zip(seeds, runs, strict=True):
            if error := run.exception():
                failures += 1
                print(f"seed {seed}: {error!r}".replace("\\n", "\n"), flush=True)
            else:
                totals += run.result()
    print(
        f"{totals['calls']:,} calls equalled Python's, of which {totals['native']:,} were native "
        f"and {totals['raised']:,} raised. {failures} of {len(seeds):,} functions differed."
    )
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
