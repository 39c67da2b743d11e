"""What a transformers model's config and modules say of its blocks, its longest sample and its costs."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from odc.kernels import fla_kernels
from odc.models.capabilities import FlopCounts
from odc.models.transformers.layers import is_delta_net

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_ACTIVE_COUNTS = ("num_experts_per_tok", "top_k_experts")
_DELTA_SLOWDOWN = 8  # How many times longer fla takes for a FLOP than matrix products do, roughly.
_PROBE_SHARE = 0.8  # What carrying it across cuts costs a part, beside its forward and backward.
_LONG_WINDOW = 8192  # Few samples reach this far, so such a layer costs what full attention does.


def rope_types(config: Any) -> set[str | None]:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return {each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict) and each}


def max_length_of(config: Any) -> int | None:
    """Dynamic rotary tables change, for all samples, once any sample passes this length."""
    unlimited = rope_types(config) and "dynamic" not in rope_types(config)
    return None if unlimited else getattr(config.get_text_config(), "max_position_embeddings", None)


def unit_paths(network: Any) -> list[str]:
    """The text decoder's outermost blocks: those that transformers never splits, else any that are listed."""
    decoder = network.get_decoder()
    root = next((path for path, module in network.named_modules() if module is decoder), "")
    listed = {
        path: block
        for parent, module in network.get_submodule(root).named_modules(prefix=root)
        if isinstance(module, nn.ModuleList)
        for path, block in ((f"{parent}.{index}", each) for index, each in enumerate(module))
    }
    unsplit = network._no_split_modules or ()
    paths = [path for path, block in listed.items() if type(block).__name__ in unsplit] or list(listed)
    return [path for path in paths if not any(path.startswith(f"{other}.") for other in paths)]


def flops_of(text: Any, units: list[nn.Module], vocab_size: int, width: int) -> FlopCounts:
    """Each block is priced by its kind, and a token pays only for the experts that it is sent to."""
    per_token, per_token_squared, widest = 6.0 * vocab_size * width, 0.0, 0.0
    kinds, unused, recurrent = getattr(text, "layer_types", None) or (), 0.0, 0.0
    for index, (config, unit) in enumerate(zip(_layer_configs(text, len(units)), units, strict=True)):
        per_token += 6 * sum(share * matrix.numel() for share, matrix in _matrices(config, unit))
        unused += 6 * sum((1 - share) * matrix.numel() for share, matrix in _matrices(config, unit))
        recurrent += sum(_delta_rule_flops(each) for each in unit.modules() if is_delta_net(each))
        # A query takes this much for each key that it sees.
        per_pair, window = _attention_flops(config, width), getattr(config, "sliding_window", None)
        kind = kinds[index] if index < len(kinds) else "sliding_attention" if window else "full_attention"
        if kind == "sliding_attention" and window and window < _LONG_WINDOW:
            per_token += per_pair * window
        elif kind == "chunked_attention":
            per_token += per_pair * config.attention_chunk_size / 2
        elif kind.endswith("attention") and kind != "linear_attention":
            per_token_squared += per_pair / 2
        widest = max(widest, per_pair)
    repeated = _PROBE_SHARE * _DELTA_SLOWDOWN * recurrent / (per_token + _DELTA_SLOWDOWN * recurrent)
    per_token += recurrent
    # The planner needs a finite crossover.
    return FlopCounts(per_token, per_token_squared or widest / 2, 1 + unused / per_token, repeated)


def activations_of(text: Any, units: list[nn.Module]) -> list[float]:
    """About how many numbers each block keeps for a token, from the sides of its matrices.

    Unfused norms and rotations keep about half as much again as the inputs and outputs of the products.
    """
    return [
        1.5 * sum(share * each.shape[:-2].numel() * sum(each.shape[-2:]) for share, each in _matrices(*block))
        for block in zip(_layer_configs(text, len(units)), units, strict=True)
    ]


def _layer_configs(text: Any, count: int) -> list[Any]:
    if getattr(text, "is_heterogeneous", False):
        return [text.per_layer_config[index] for index in range(count)]
    return [text] * count


def _matrices(config: Any, unit: nn.Module) -> Iterator[tuple[float, nn.Parameter]]:
    """Each with the share of it that a token uses."""
    experts = _first_of(config, _EXPERT_COUNTS) or 1
    used = (_first_of(config, _ACTIVE_COUNTS) or experts) / experts
    for name, matrix in unit.named_parameters():
        if matrix.ndim > 1:
            yield used if "experts" in name.split(".") else 1, matrix


def _attention_flops(config: Any, width: int) -> float:
    """Under latent attention keys are wider than `head_dim`, and ODC's kernels widen values to match."""
    heads = getattr(config, "num_attention_heads", None) or 1
    return 12.0 * heads * (_first_of(config, ("qk_head_dim", "head_dim")) or width // heads)


def _delta_rule_flops(layer: Any) -> float:
    """For a token: three products with the state, and five within its chunk."""
    key, value = layer.head_k_dim, layer.head_v_dim
    return 6.0 * layer.num_v_heads * (3 * key * value + fla_kernels.CHUNK * (3 * key + 2 * value))


def _first_of(config: Any, keys: tuple[str, ...]) -> int:
    return next(filter(None, (getattr(config, key, 0) for key in keys)), 0)
