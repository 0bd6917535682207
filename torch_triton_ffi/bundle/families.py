"""Works out a model's calls of ops at all sizes in some ranges, from probes at a few.

One line of a model calls an op with sizes and strides that are polynomials of the model's sizes,
such as `64 * batch * tokens`. We call those calls a *family*. The polynomials are fitted to probes
at the low end of the ranges, where a probe is cheap, and are checked there and at the high end of
each range. Where a check fails, as it does at the edge of a sliding window, the ranges are divided
and each part is fitted again.
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from ..patching.usual_calls import CACHED, Scenario, Sizes
from .probes import SeenCall

Ranges = dict[str, range]
# A probe's sizes, as the distance of each from the low end of its range.
Steps = tuple[int, ...]


def _term(powers: Steps, steps: Any) -> Any:
    """A term of Newton's form, which has whole coefficients. Each power is at most 2."""
    pairs = zip(powers, steps, strict=True)
    return math.prod(x if power == 1 else x * (x - 1) // 2 for power, x in pairs if power)


@dataclasses.dataclass(frozen=True)
class Family:
    """The calls that one line of a model makes, whose `SeenCall.numbers` are polynomials."""

    call: SeenCall = dataclasses.field(compare=False)
    kind: Hashable
    origin: tuple[tuple[str, int], ...]
    terms: tuple[Steps, ...]
    # For each of the call's numbers, the coefficient of each term.
    coefficients: tuple[tuple[int, ...], ...]

    def numbers_at(self, sizes: Sizes) -> list[Any]:
        """The sizes may be arrays. A number that does not vary is an int even then."""
        steps = [sizes[name] - lowest for name, lowest in self.origin]
        values = {
            row: sum(c * _term(term, steps) for c, term in zip(row, self.terms, strict=True) if c)
            for row in set(self.coefficients)
        }
        return [values[row] for row in self.coefficients]


def families_of(
    scenario: Scenario, probe: Callable[[Sizes], list[SeenCall]]
) -> Iterator[tuple[Family, Ranges]]:
    """Yields the families of a scenario, each with the ranges in which it may be called."""
    # Torch chooses strides differently around a size of 1, so that has polynomials of its own. One
    # cached token is not special, because ops only see that count added to the new tokens'.
    parts = [
        [values[:1], values[1:]] if values[0] == 1 and name != CACHED else [values]
        for name, values in scenario.ranges.items()
    ]
    for choice in itertools.product(*parts):
        ranges = dict(zip(scenario.ranges, choice, strict=True))
        if all(choice) and any(scenario.applies(_end(ranges, end)) for end in (0, -1)):
            yield from ((family, ranges) for family in _Fitter(scenario, probe).families_in(ranges))


def _end(ranges: Ranges, end: int) -> dict[str, int]:
    return {name: values[end] for name, values in ranges.items()}


class _Fitter:
    """Finds the families in one set of ranges, and probes no sizes twice."""

    def __init__(self, scenario: Scenario, probe: Callable[[Sizes], list[SeenCall]]) -> None:
        self._applies, self._probe = scenario.applies, probe
        self._seen: dict[tuple[int, ...], list[tuple[Hashable, list[int], SeenCall]]] = {}
        self._families: dict[Family, None] = {}

    def families_in(self, whole: Ranges) -> list[Family]:
        pending = [whole]
        while pending:
            ranges = pending.pop()
            if name := self._fit(ranges):
                cut = 1
            elif name := self._size_with_unpredicted_call(ranges):
                cut = len(ranges[name]) // 2
            else:
                continue
            # The upper part comes first, because its families often explain the lower one's end.
            pending += [ranges | {name: part} for part in (ranges[name][:cut], ranges[name][cut:])]
        return list(self._families)

    def _calls_at(self, sizes: Sizes) -> list[tuple[Hashable, list[int], SeenCall]]:
        if (key := tuple(sizes.values())) not in self._seen:
            self._seen[key] = [(call.kind(), call.numbers(), call) for call in self._probe(sizes)]
        return self._seen[key]

    def _fit(self, ranges: Ranges) -> str | None:
        """Adds the families at the low end, or names a size along which the calls are irregular."""
        room = [len(values) - 1 for values in ranges.values()]

        def along(axis: int, count: int) -> Steps:
            return tuple(count * (other == axis) for other in range(len(room)))

        def calls(steps: Steps) -> Any:
            pairs = zip(ranges.items(), steps, strict=True)
            return self._calls_at({name: values[step] for (name, values), step in pairs})

        terms = list(itertools.product(*(range(min(most, 1) + 1) for most in room)))
        terms += [along(axis, 2) for axis, most in enumerate(room) if most >= 2]
        checks = [along(axis, 3) for axis, most in enumerate(room) if most >= 3]
        checks.append(tuple(min(most, 3) for most in room))
        first = calls(terms[0])
        coefficients: dict[Steps, Any] = {}
        # In this order, every term is zero at the steps of all the terms before it.
        for steps in (*sorted(terms, key=sum), *checks):
            if [kind for kind, _, _ in calls(steps)] == [kind for kind, _, _ in first]:
                numbers = np.array([n for _, row, _ in calls(steps) for n in row], np.int64)
                rest = numbers - sum(c * _term(term, steps) for term, c in coefficients.items())
                if steps in terms:
                    coefficients.setdefault(steps, rest)
                if steps in terms or not rest.any():
                    continue
            return next(name for name, step in zip(ranges, steps, strict=True) if step)
        rows = zip(*(column.tolist() for column in coefficients.values()), strict=True)
        origin = tuple(_end(ranges, 0).items())
        for kind, numbers, call in first:
            own = tuple(itertools.islice(rows, len(numbers)))
            self._families.setdefault(Family(call, kind, origin, tuple(coefficients), own))
        return None

    def _size_with_unpredicted_call(self, ranges: Ranges) -> str | None:
        """Names a size at whose high end the model makes a call that no family predicts."""
        for name in ranges:
            for sizes in self._high_ends(ranges, name):
                known = {(family.kind, *family.numbers_at(sizes)) for family in self._families}
                if any((kind, *row) not in known for kind, row, _ in self._calls_at(sizes)):
                    return name
        return None

    def _high_ends(self, ranges: Ranges, name: str) -> Iterator[Sizes]:
        """Yields the sizes at which the one called `name` is highest, and the others are lowest.

        A model stops calling some ops at large sizes, as it does our attention. In that case the
        largest sizes at which it still makes all of its calls are yielded too.
        """
        lowest, values = _end(ranges, 0), np.array(ranges[name])
        applies = np.broadcast_to(self._applies(lowest | {name: values}), len(values))
        line = [lowest | {name: value} for value in values[applies].tolist()]

        def lacks_calls(sizes: Sizes) -> bool:
            return len(self._calls_at(sizes)) < len(self._calls_at(lowest))

        yield from line[-1:]
        if line and lacks_calls(line[-1]):
            yield from line[: bisect.bisect_left(line, True, key=lacks_calls)][-1:]
