"""Every operator on ints and floats of both signs means in a plan what it means in Python."""

import collections
import os
import random

import pytest

from generated_numbers import INT_OPERATORS, compare, compare_seed

SEEDS = int(os.environ.get("TFF_TEST_SEEDS", "120"))
SIGNED_OPERANDS = [("(rows - width)", "-4"), ("-rows", "width"), ("j", "k"), ("rows", "-width")]


def signs_of(operator):
    """Functions that branch on the sign of a result, where a wrong value range drops a guard."""
    for left, right in SIGNED_OPERANDS:
        right += " % 7 - 2" if operator in ("<<", ">>", "**") and right != "-4" else ""
        yield f"""def host(x, index, total, j, k, u, v):
            rows, width = x.shape
            result = ({left}) {operator} ({right})
            return [max(result, 0), min(result, -1), 1 if result == 0 else 2]"""


@pytest.mark.parametrize("operator", [*INT_OPERATORS, "/", "<<", ">>", "**"])
def test_comparisons_of_each_operators_result(operator):
    for source in signs_of(operator):
        counts = compare(source, random.Random(0), 150)
        assert counts["native"] >= (counts["calls"] - counts["raised"]) // 2, source


@pytest.mark.parametrize("first", range(0, SEEDS, 20))
def test_generated_functions_equal_pythons(first):
    counts = sum((compare_seed(first + n, 150) for n in range(20)), collections.Counter())
    assert counts["raised"] > 0
    assert counts["native"] > counts["calls"] // 3
