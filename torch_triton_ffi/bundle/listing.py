"""Lists a bundle's functions, plans and kernels, for `python -m torch_triton_ffi inspect`."""

import os
import textwrap
from collections.abc import Iterator
from typing import Any

from ..kernel.arguments import bits_to_float
from .file import FORMAT, OpenBundle
from .functions import ROLES

_TITLES = ("plan", "forward plan", "backward plan")


def _plan_lines(title: str, plan: dict[str, Any], with_steps: bool) -> Iterator[str]:
    shown = (a for a in plan["arguments"] if not a["is"][0].startswith(("@context", "a list of")))
    arguments = "; ".join(f"{a['name']}: {a['is'][0].removeprefix('@')}" for a in shown)
    yield f"  {title} for {plan['target']}: {arguments}"
    if called := sorted({step["op"] for step in plan["steps"] if "op" in step}):
        yield f"    needs torch, for {', '.join(called)}"
    if tuning := plan.get("tuning"):
        yield from (f"    config of {config}" for config in tuning["configs"])
        for key in tuning["tuned_for"]:
            parts = zip(tuning["names"], tuning["is_float"], key, strict=True)
            texts = (f"{n} = {bits_to_float(v) if is_float else v}" for n, is_float, v in parts)
            yield "    tuned for " + ", ".join(texts)
    if with_steps:
        yield "    modes: " + ", ".join(f"{name} {value}" for name, value in plan["modes"].items())
        yield textwrap.indent(plan["text"].partition("\n")[2], "    ")


def _variant_text(names: list[str], variant: dict[str, Any]) -> str:
    """Describes a kernel variant: its parameter types, its constexprs and what it assumes."""
    constants, special = [], []
    for assumed in variant["assumes"]:
        name, test = names[assumed["argument"]], assumed["test"]
        if "value" in assumed:
            value = assumed["value"]
            constants.append(f"{name}={bits_to_float(value) if test == 'equals float' else value}")
        elif test != "32 bits":
            special.append(f"{name} is {'of ' * (test == '64 bits')}{test}")
    types = ",".join(parameter["type"] for parameter in variant["parameters"])
    parts = filter(None, (types, " ".join(constants), ", ".join(special) or "unspecialised"))
    return f"  {'; '.join(parts)} ({variant['code'][1]:,} bytes)"


def listing(path: str, with_steps: bool) -> Iterator[str]:
    """Yields the lines to print. `with_steps` adds each plan's guards and steps."""
    manifest = OpenBundle(path).manifest
    yield f"{path}: format {FORMAT}, {os.path.getsize(path):,} bytes"
    versions = (f"{name} {version}" for name, version in manifest["made_by"].items())
    yield "made by " + ", ".join(versions)
    yield "targets: " + ", ".join(manifest["targets"])
    for entry in manifest["functions"]:
        kind = "op" if "schema" in entry else "launcher"
        yield f"\n{kind} {entry['name']}{entry.get('schema', '')}"
        for role, title in zip(ROLES, _TITLES, strict=True):
            for plan in entry[role]:
                yield from _plan_lines(title, plan, with_steps)
    for kernel in manifest["kernels"]:
        yield f"\nkernel {kernel['name']} for {kernel['target']}"
        yield from (_variant_text(kernel["arguments"], variant) for variant in kernel["variants"])
