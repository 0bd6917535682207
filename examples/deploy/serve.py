"""Serves from the bundle that ship.py wrote, with neither Triton nor the kernels' source.

python serve.py FOLDER/ops.tff
"""

import sys

import torch

import torch_triton_ffi as tff


def main(path: str) -> None:
    ops = tff.load(path)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tff.frozen(), torch.inference_mode():
        for rows, width in ((2, 64), (31, 100), (500, 33)):
            x, y = torch.randn(2, rows, width, device=device)
            scores = tff.softmax(ops["shop::blend"](x, y, 0.25))
            torch.testing.assert_close(scores, torch.lerp(x, y, 0.25).softmax(-1))
            print(f"{rows} x {width} matches PyTorch")
        try:
            tff.softmax(torch.randn(2, 1000, device=device))
        except RuntimeError as error:
            print(error)


if __name__ == "__main__":
    main(sys.argv[1])
