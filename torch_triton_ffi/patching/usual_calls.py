"""Lists the ways in which a model may be called, given one example, for `tff.precompile`.

A model of transformers calls our ops differently with a padding mask, with positions for each row,
and on top of a cache. `generate` and `Trainer` do all of that, so one example stands for them all.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..library.op import Op
from ..nn.eligibility import is_bare_linear
from ..ops.gated_linear import gated_linear
from ..ops.geglu import geglu
from ..ops.short_attention import MOST_QUERIES
from ..ops.swiglu import swiglu
from .causal_lm import AT_ANY_SIZE, DEFERS, defers_at

# A value for each size that varies, by name. `Scenario.applies` gets an array of values for each.
Sizes = Mapping[str, Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

CACHED = "cached tokens"
# With more new tokens than this on top of a cache, our attention needs no further plan or tile.
_MOST_NEW_TOKENS = 2 * MOST_QUERIES
_INPUTS = ("input_ids", "inputs_embeds")
_PADDING = ("attention_mask", "position_ids")
_COUNT = "num_items_in_batch"
_LABELS = ("labels", "shift_labels")
# The arguments that have a value for each token, and so always vary with the tokens.
PER_TOKEN = (*_PADDING, *_LABELS, "token_type_ids")


@dataclasses.dataclass(frozen=True)
class Scenario:
    """One way to call a model, at any sizes in `ranges` to which it `applies`."""

    ranges: dict[str, range]
    arguments: Callable[[Sizes], Arguments]
    has_gradient: bool = False
    # The attributes that the model's modules have during the call, as (module, name, value).
    settings: tuple[tuple[torch.nn.Module, str, Any], ...] = ()
    applies: Callable[[Sizes], Any] = lambda sizes: True


class TokenSizes(NamedTuple):
    """The names of the two sizes of a language model's input."""

    batch: str
    tokens: str


def token_input_of(model: torch.nn.Module, kwargs: dict[str, Any]) -> str | None:
    """The argument whose first two sizes are the batch and the tokens, if the model is known."""
    config = getattr(model, "config", None)
    if not hasattr(model, "can_generate") or getattr(config, "is_encoder_decoder", True):
        return None
    given = (name for name in _INPUTS if isinstance(kwargs.get(name), torch.Tensor))
    return next((name for name in given if kwargs[name].dim() >= 2), None)


def scenarios_of(model: Any, example: Scenario, names: TokenSizes | None) -> Iterator[Scenario]:
    """Yields the scenarios that `example` stands for. `names` is None for an unknown model."""
    modules = list(model.modules())
    calls = _variations(model, example, [(), _PADDING]) if names else [example]
    continued = []
    if names and _is_causal(model):
        continued = [_on_top_of_cache(model, example, names.tokens, on) for on in (False, True)]
    evaluating = tuple((module, "training", False) for module in modules)
    for call in (*calls, *continued):
        yield dataclasses.replace(call, settings=evaluating, has_gradient=False)
    if not example.has_gradient:
        if any(module.training for module in modules):
            yield example
        return
    # A reentrant checkpoint would hide the calls that need a gradient in its backward.
    flag = "gradient_checkpointing"
    settings = tuple((module, flag, False) for module in modules if vars(module).get(flag) is True)
    heads = [module for module in modules if hasattr(type(module), DEFERS) and names]
    heads = [head for head in heads if getattr(head, DEFERS) and is_bare_linear(head.lm_head)]
    undeferred = tuple((head, DEFERS, False) for head in heads)
    if names:
        # The mask changes the strides of rope's gradients, and `position_ids` changes those of its
        # cosines and sines. So training is also probed with each of the two alone.
        calls += _variations(model, example, [(name,) for name in _PADDING])
    for call in calls:
        yield dataclasses.replace(call, settings=settings + undeferred, has_gradient=True)
        if names:
            yield from (_deferring(call, head, names, settings) for head in heads)


def _is_causal(model: Any) -> bool:
    return bool(model.can_generate()) and _cache_name_of(model) is not None


def _cache_name_of(model: Any) -> str | None:
    """What the model calls its cache, as an argument and in its output. Releases differ in this."""
    return next((name for name in ("past_key_values", "cache") if _takes(model, name)), None)


def _takes(model: Any, name: str) -> bool:
    """Whether the model of transformers has this parameter. `model` may be a wrapper, as PEFT's."""
    own = next(module for module in model.modules() if hasattr(type(module), "can_generate"))
    return name in inspect.signature(own.forward).parameters


def _shape_of(model: Any, kwargs: dict[str, Any]) -> tuple[int, int, torch.device]:
    given = kwargs[token_input_of(model, kwargs) or ""]
    return given.size(0), given.size(1), given.device


def _padding(model: Any, kwargs: dict[str, Any], cached: int = 0) -> dict[str, Any]:
    """The mask and the positions that `generate` passes for a batch with padding."""
    batch, tokens, device = _shape_of(model, kwargs)
    mask = torch.ones(batch, cached + tokens, dtype=torch.long, device=device)
    mask[0, 0] = 0
    positions = torch.arange(cached, cached + tokens, device=device).repeat(batch, 1)
    found = {"attention_mask": mask, "position_ids": positions}
    return {name: value for name, value in found.items() if _takes(model, name)}


def _without_padding(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Drops the usual mask and positions. Those of another rank are the user's own, and stay."""
    return {
        name: value
        for name, value in kwargs.items()
        if name not in _PADDING or getattr(value, "ndim", 2) != 2
    }


def _variations(model: Any, example: Scenario, choices: list[tuple[str, ...]]) -> list[Scenario]:
    """The example with each choice of the padding's arguments, with and without a new cache."""

    def arguments(chosen: tuple[str, ...], options: dict[str, Any], sizes: Sizes) -> Arguments:
        args, kwargs = example.arguments(sizes)
        padding = {name: value for name, value in _padding(model, kwargs).items() if name in chosen}
        kwargs = padding | _without_padding(kwargs) | options
        if "labels" in kwargs and _is_causal(model):
            # `Trainer` passes this count, with which the loss is a sum and not a mean.
            kwargs = {name: value for name, value in kwargs.items() if name != _COUNT}
            kwargs |= {_COUNT: 1} if chosen else {}
        return args, kwargs

    caches = [{"use_cache": False}, {"use_cache": True}] if _is_causal(model) else [{}]
    return [
        Scenario(example.ranges, functools.partial(arguments, chosen, options))
        for options in caches
        for chosen in choices
    ]


def _on_top_of_cache(model: Any, example: Scenario, tokens: str, is_padded: bool) -> Scenario:
    """A call that continues an earlier one. The range of `tokens` bounds the two together."""
    most, name = max(example.ranges[tokens][-1], 2), _cache_name_of(model) or ""

    def call_of(count: int, cached: int, sizes: Sizes) -> Arguments:
        args, kwargs = example.arguments({**sizes, tokens: count})
        kwargs = {k: v for k, v in _without_padding(kwargs).items() if k not in _LABELS}
        padding = _padding(model, kwargs, cached) if is_padded else {}
        return args, padding | kwargs | {"use_cache": True, "return_dict": True}

    def arguments(sizes: Sizes) -> Arguments:
        args, kwargs = call_of(sizes[CACHED], 0, sizes)
        cache = getattr(model(*args, **kwargs), name)
        args, kwargs = call_of(sizes[tokens], sizes[CACHED], sizes)
        return args, kwargs | {name: cache}

    new = range(1, min(most, _MOST_NEW_TOKENS + 1))
    ranges = example.ranges | {tokens: new, CACHED: range(1, most)}
    return Scenario(ranges, arguments, applies=lambda sizes: sizes[CACHED] + sizes[tokens] <= most)


def _deferring(call: Scenario, head: Any, names: TokenSizes, settings: tuple[Any, ...]) -> Scenario:
    """The call with the fused loss, which applies to the batches that are large enough for it."""
    return dataclasses.replace(
        call,
        has_gradient=True,
        settings=(*settings, (head, DEFERS, AT_ANY_SIZE), (head, "training", True)),
        applies=lambda sizes: defers_at(head, sizes[names.batch] * sizes[names.tokens]),
    )


def unfused(op: Op, args: Any) -> tuple[Op, Any] | None:
    """The call that a module makes in place of this one under `torch.compile`, or with hooks."""
    if op is not gated_linear:
        return None
    gate, up, _, is_gelu = args
    return geglu if is_gelu else swiglu, (gate, up)
