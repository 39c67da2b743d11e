"""Lets layers that relate tokens outside transformers' attention interface take a microbatch.

Such a layer keeps its own code. For as long as it runs microbatches, the instance gets a `forward` that hands
that code what it lacks. Classes and modules stay as they are, and the trial checks the result.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from transformers.activations import ACT2FN

from odc.kernels.recurrent import Convolution, DeltaRule
from odc.models.transformers.attention import batch_in

Function = Callable[..., Any]

_DELTA_RULE = "torch_chunk_gated_delta_rule"
_KERNEL_CHOOSER = "transformers.integrations.hub_kernels"


def packed_forwards(network: nn.Module) -> dict[nn.Module, Function]:
    """A `forward` for each layer that needs one. A layer whose own has been replaced is left alone."""
    forwards = {}
    for layer in network.get_decoder().modules():  # type: ignore[operator]
        if "forward" in vars(layer):
            continue
        if is_delta_net(layer):
            forwards[layer] = _with_spans(layer)
        elif {"get_seq_length", "arange", "ALL_ATTENTION_FUNCTIONS"} <= _names_in(layer):
            forwards[layer] = _with_positions(layer)
    return forwards


def plain_forwards(network: nn.Module) -> dict[nn.Module, Function]:
    """A `forward` in plain PyTorch for each layer that would call a package of kernels, if it is installed.

    transformers chooses those as it is imported, and then calls them on a CPU's tensors too.
    """
    forwards = {}
    for layer in network.modules():
        plain = {
            name: inspect.unwrap(each) for name, each in globals_of(layer).items() if _may_be_a_kernel(each)
        }
        if plain and "forward" not in vars(layer):
            forwards[layer] = with_globals(layer, plain)
    return forwards


@contextmanager
def installed(forwards: Mapping[nn.Module, Function]) -> Iterator[None]:
    for layer, forward in forwards.items():
        layer.forward = forward
    try:
        yield
    finally:
        for layer in forwards:
            del layer.forward


def is_delta_net(layer: nn.Module) -> bool:
    return _DELTA_RULE in _names_in(layer)


def _names_in(layer: nn.Module) -> set[str]:
    """The globals and attributes that its class's `forward` mentions."""
    code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
    return set(code.co_names if code else ())


def globals_of(layer: nn.Module) -> dict[str, Any]:
    """Those that its class's `forward` mentions."""
    scope = getattr(inspect.unwrap(type(layer).forward), "__globals__", {})
    return {name: scope[name] for name in _names_in(layer) if name in scope}


def with_globals(layer: nn.Module, replacements: Mapping[str, Any]) -> Function:
    """A copy of the layer's `forward`, which finds these in the place of its module's globals."""
    own = inspect.unwrap(type(layer).forward)
    scope = {**own.__globals__, **replacements}
    copy = FunctionType(own.__code__, scope, own.__name__, own.__defaults__, own.__closure__)
    copy.__kwdefaults__ = own.__kwdefaults__
    return MethodType(torch.compiler.disable(copy), layer)  # The compiler would take the module's globals.


def _may_be_a_kernel(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__globals__.get("__name__") == _KERNEL_CHOOSER


def _with_spans(layer: Any) -> Function:
    """A `forward` in which the functions that mix tokens go through `Packed.recur`."""
    plain_rule, number = inspect.unwrap(globals_of(layer)[_DELTA_RULE]), getattr(layer, "layer_idx", 0)

    def causal_conv1d_fn(
        rows: torch.Tensor, weight: torch.Tensor, bias: Any = None, activation: Any = None, **options: Any
    ) -> torch.Tensor:
        convolution = Convolution(number, weight, bias, silu=activation in ("silu", "swish"))
        result = (
            batch_in(options).recur(convolution, rows.squeeze(0).T.to(weight.dtype)).T[None].to(rows.dtype)
        )
        return result if convolution.silu or activation is None else ACT2FN[activation](result)

    def causal_conv1d_forward(module: nn.Conv1d, rows: torch.Tensor, *_: Any, **options: Any) -> torch.Tensor:
        """Later releases of transformers call this in its place."""
        return causal_conv1d_fn(rows, module.weight.squeeze(1), module.bias, **options)

    def delta_rule(*inputs: torch.Tensor, g: torch.Tensor, beta: torch.Tensor, **options: Any) -> Any:
        rule = DeltaRule(number, plain_rule, options["use_qk_l2norm_in_kernel"])
        return batch_in(options).recur(rule, *(each.squeeze(0) for each in (*inputs, g, beta)))[None], None

    ours = {each.__name__: each for each in (causal_conv1d_fn, causal_conv1d_forward)}
    return with_globals(layer, ours | {_DELTA_RULE: delta_rule})


def _with_positions(layer: nn.Module) -> Function:
    """For attention that counts positions on from its cache's length, as Llama 4 does for its temperature."""
    own = layer.forward
    cache_argument = "cache" if "cache" in inspect.signature(own).parameters else "past_key_values"

    def forward(*args: Any, **options: Any) -> Any:
        return own(*args, **options | {cache_argument: _Offsets(batch_in(options).positions)})

    return forward


class _Offsets:
    """A cache that holds nothing, and whose length is the distance of each row from its token's position."""

    def __init__(self, positions: torch.Tensor) -> None:
        self._positions = positions

    def get_seq_length(self, layer: int) -> torch.Tensor:
        return self._positions - torch.arange(len(self._positions), device=self._positions.device)

    def update(self, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        return key, value
