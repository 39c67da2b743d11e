"""What a transformers model's config and modules say of its blocks, its longest sample and its costs."""

from typing import Any

from torch import nn

from odc.models.capabilities import FlopCounts

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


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


def costs_of(text: Any, units: list[nn.Module], vocab_size: int, width: int) -> tuple[FlopCounts, int]:
    """FLOPs, and activations per token. A token pays only for the experts that it is sent to."""
    if getattr(text, "is_heterogeneous", False):  # Its layers differ, and the first stands for all.
        text = text.per_layer_config[0]
    experts = next(filter(None, (getattr(text, key, 0) for key in _EXPERT_COUNTS)), 1)
    used = (getattr(text, "num_experts_per_tok", None) or experts) / experts
    weights = edges = 0.0
    for name, matrix in (each for unit in units for each in unit.named_parameters() if each[1].ndim > 1):
        share = used if "experts" in name.split(".") else 1
        weights += share * matrix.numel()
        edges += share * matrix.shape[:-2].numel() * sum(matrix.shape[-2:])
    heads = getattr(text, "num_attention_heads", None) or 1
    queries = heads * (getattr(text, "head_dim", None) or width // heads)
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * len(units)
    window = kinds.count("sliding_attention") * (getattr(text, "sliding_window", None) or 0)
    flops = FlopCounts(
        per_token=6.0 * (weights + vocab_size * width) + 12.0 * window * queries,
        per_token_squared=6.0 * max(kinds.count("full_attention"), 1) * queries,
    )
    # Unfused norms and rotations keep about as much again as the inputs and outputs of the products.
    return flops, round(1.5 * edges)
