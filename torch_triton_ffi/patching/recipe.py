"""The base class of the recipes, and the reasons for leaving a class alone that they share."""

import dataclasses
from typing import Any, TypeAlias

# The packages whose classes we patch. The second holds the code that `trust_remote_code` loads.
MODEL_PACKAGES = ("transformers", "transformers_modules")
# The packages that may define those classes' methods. Transformers uses decorators from `kernels`.
METHOD_PACKAGES = (*MODEL_PACKAGES, "kernels")

REPLACED = "its class's forward has been replaced"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to patch the classes that have one kind of code. Equal recipes share a subclass."""

    def ops(self, module: Any) -> str:
        """What `module` uses once it is patched, for the report."""
        raise NotImplementedError

    def objection(self, module: Any) -> str | None:
        """Why this instance of the class must be left alone, or None if it can be patched."""
        return None

    def members(self, original: Any) -> dict[str, Any]:
        """The attributes that the patched subclass of `original` defines."""
        raise NotImplementedError


# What is known of a class: its recipe, or the reason for the report why it has none. It is None for
# a class, such as Linear, that nobody would expect to be patched.
Verdict: TypeAlias = Recipe | str | None
