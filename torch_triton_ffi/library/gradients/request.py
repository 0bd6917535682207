"""The first argument of a hidden forward, which says what compilers and modes would otherwise lose.

A schema has no type for a record, so the argument is a string such as
`10 jvp cuda=bfloat16|{"saved_tensors":…}`. Bundles and compiled graphs store it, so its form must
not change. csrc/torch/autograd/autograd.cc writes it too, with only the digits.
"""

import dataclasses

from ..autocast import AutocastState

_JVP, _BUNDLE = "jvp", "bundle:"


@dataclasses.dataclass(frozen=True)
class GradRequest:
    """Tells a hidden forward which derivatives its caller wants."""

    needs: tuple[bool, ...]  # For each tensor argument, whether it needs a gradient.
    has_tangents: bool = False
    autocast: AutocastState = dataclasses.field(default_factory=AutocastState)
    # What a compiled backward takes `ctx` to hold. See expected.py.
    expected: str = ""
    # The digest of the one bundle whose plans may serve the call. See Note [Another release's ctx]
    # in kernels.py.
    bundle: str = ""

    @classmethod
    def decode(cls, text: str) -> "GradRequest":
        head, _, expected = text.partition("|")
        head, _, bundle = head.partition(f" {_BUNDLE}")
        digits, *words = head.split(" ")
        autocast = AutocastState.decode(" ".join(word for word in words if word != _JVP))
        return cls(
            tuple(digit == "1" for digit in digits), _JVP in words, autocast, expected, bundle
        )

    def encode(self) -> str:
        words = [
            _JVP if self.has_tangents else "",
            self.autocast.encode(),
            self.bundle and _BUNDLE + self.bundle,
        ]
        head = " ".join(["".join(str(int(need)) for need in self.needs), *filter(None, words)])
        return f"{head}|{self.expected}" if self.expected else head
