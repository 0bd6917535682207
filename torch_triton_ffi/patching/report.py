"""What `tff.patch` and `tff.unpatch` return."""

import collections


class Report:
    """Which modules were changed and which were left alone. Print it for a summary.

    `changed` maps a module's name to the built-in ops that the patch uses there. `skipped` maps a
    module's name to the reason why it was left alone. A module that has no recipe is in neither.
    """

    def __init__(self, verb: str) -> None:
        self.changed: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        self._verb = verb
        self._class_names: dict[str, str] = {}

    def __repr__(self) -> str:
        lines = self._section(self._verb, self.changed)
        return "\n".join(
            lines + (self._section("Left alone", self.skipped) if self.skipped else [])
        )

    def _note(self, section: dict[str, str], name: str, module: object, text: str) -> None:
        section[name] = text
        self._class_names[name] = type(module).__name__

    def _section(self, title: str, texts: dict[str, str]) -> list[str]:
        counts = collections.Counter((self._class_names[name], texts[name]) for name in texts)
        heading = f"{title}: {len(texts)} module{'' if len(texts) == 1 else 's'}"
        return [heading, *(f"{count:6} {kind}: {text}" for (kind, text), count in counts.items())]
