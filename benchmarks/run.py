"""Times torch_triton_ffi beside its peers, in one run on one device."""

import argparse
import importlib
import importlib.metadata
import json
import re
import sys
from pathlib import Path

import torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    default_device = "gpu" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("gpu", "cpu"), default=default_device)
    parser.add_argument("--only", default="", metavar="REGEX", help="the titles to measure")
    arguments = parser.parse_args()
    destination, device = arguments.json, arguments.device
    if device == "gpu" and not torch.cuda.is_available():
        sys.exit("--device gpu needs a CUDA device.")
    setting = {
        name: importlib.metadata.version(name) for name in ("torch", "triton", "apache-tvm-ffi")
    }
    if device == "gpu":
        setting["gpu"] = torch.cuda.get_device_name()
    else:
        setting["cpu"] = f"{torch.backends.cpu.get_cpu_capability()} x {torch.get_num_threads()}"
    print(", ".join(f"{name} {value}" for name, value in setting.items()))

    results = {}
    for title, measure, with_ratios in importlib.import_module(f"{device}_cases").BENCHMARKS:
        if not re.search(arguments.only, title):
            continue
        figures = measure()
        baseline = next(iter(figures.values()))
        print(f"\n{title}")
        results[title] = rows = {name: {"value": value} for name, value in figures.items()}
        for name, value in figures.items():
            line = f"  {name:24}{value:10.2f}"
            if with_ratios:
                rows[name]["ratio"] = value / baseline
                line += f"{value / baseline:8.2f} x"
            print(line)
    if destination:
        destination.write_text(json.dumps({"setting": setting, "results": results}, indent=2))


if __name__ == "__main__":
    main()
