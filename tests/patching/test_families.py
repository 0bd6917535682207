"""A sample of the comparison that tests/support/families.py makes for every model type."""

import pytest

from families import compare

pytestmark = pytest.mark.usefixtures("quick_compiles")

LLAMAS_OPS = "rms_norm swiglu rope attention cross_entropy"


@pytest.mark.parametrize(
    ("model_type", "ops", "decoding"),
    [
        ("phi3", LLAMAS_OPS, "all"),  # a fused gate and up projection
        ("qwen3_moe", LLAMAS_OPS, "all"),
        ("qwen2_5_vl", LLAMAS_OPS, "all"),
        ("qwen3_5_text", LLAMAS_OPS, "some"),  # linear attention, and partial rope
        ("gemma4_text", "rms_norm geglu rope attention cross_entropy", "all"),  # shared keys
        ("gpt2", "layer_norm attention cross_entropy", "all"),  # dropout, and a positional cache
    ],
)
def test_a_family_is_patched_and_matches_stock(model_type, ops, decoding):
    outcome = compare(model_type)
    assert (outcome.ops, outcome.training, outcome.decoding) == (ops.split(), "all", decoding)
