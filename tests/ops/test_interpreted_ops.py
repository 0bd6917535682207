"""The built-in ops under TRITON_INTERPRET=1, which must be set before Triton is imported."""

from helpers import run_script

SCRIPT = """
import pytest, torch, torch_triton_ffi as tff
from torch.utils._pytree import tree_leaves
from op_cases import CASES, Case, bf16, f16, f32, f64, round_trip

torch.manual_seed(0)
# The interpreter is slow, so these are the small cases.
TITLES = ("strided", "halves", "bare", "partial", "unreduced", "one_row", "all_ignored")
calls = [(case, f32) for case in CASES if case.title in TITLES]
SMALL = {
    "add": lambda m: (m(3, 5), m(5)),
    "softmax": lambda m: (m(3, 5), 0),
    "rms_norm": lambda m: (m(3, 40), m(40), 0.1),
    "add_rms_norm": lambda m: (m(3, 40), m(3, 40), m(40)),
    "layer_norm": lambda m: (m(3, 40), m(40), m(40), 0.1),
    "geglu": lambda m: (m(3, 40), m(3, 40)),
    "rope": lambda m: (m(1, 2, 3, 8), m(1, 1, 3, 8), m(1, 3, 8), m(1, 3, 8)),
    "cross_entropy": lambda m: (m(5, 40), m.labels(40, 5), -100, "sum", 0.1),
    "linear_cross_entropy": lambda m: (m(5, 8), m(40, 8), m.labels(40, 5), -100, "mean", 0.1),
}
for dtype in (f64, f16, bf16):
    calls += [(Case(name, "small", make), dtype) for name, make in SMALL.items()]
calls += [(Case("layer_norm", "wide", lambda m: (m(1, 16400), m(16400), m(16400))), f64)]

for case, dtype in calls:
    args = case.make(dtype)
    grads = [torch.randn_like(result) for result in tree_leaves(case.reference(*args))]
    tolerance = torch.finfo(dtype).eps * (50 if dtype.itemsize > 2 else 5)
    for ours, theirs in zip(*(round_trip(f, args, grads) for f in (case.op, case.reference))):
        assert torch.equal(ours.isnan(), theirs.isnan()), case
        ours, theirs = (tensor.double().nan_to_num() for tensor in (ours, theirs))
        assert (ours - theirs).norm() <= tolerance * theirs.norm(), (case, dtype)
    assert tff.stats(case.op).native_calls == 0

with pytest.raises(Exception, match="tff::cross_entropy.*out of bounds"):
    tff.cross_entropy(torch.ones(2, 4), torch.tensor([1, 4]))
"""


def test_every_op_matches_torch_forward_and_backward(tmp_path):
    run_script(tmp_path, SCRIPT, TRITON_INTERPRET=1)
