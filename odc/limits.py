"""The largest values that a config, a model's config and the commands take. docs/limits.md lists them.

Each is far above real use. They turn a slip of the hand into a message, in place of a machine out of memory.
"""

import re
import reprlib
from typing import Any

from odc.errors import UsageError

MAX_LOCAL_RANKS = 1024
MAX_RANKS = 2**16
MAX_BATCH = 2**22
MAX_TOKENS = 2**40
MAX_STEPS = 2**40
MAX_STALENESS = 64
MAX_WHOLE_NUMBER = 2**64 - 1
"""For every option that has no lower limit of its own."""
MAX_BUFFER_BYTES = 2**33
MAX_LORA_RANK = 2**14
MAX_NEW_TOKENS = 2**24
MAX_REWARD_THREADS = 2**12
MAX_FACTOR = 10**9
"""For speeds, rates and prices, which are multiplied and divided and must stay finite."""
MAX_PARAMETERS = 10**13
MAX_DATA_PATHS = 1024
MAX_NESTING = 32
MAX_JSON_BYTES = 64 * 2**20
MAX_JSON_VALUES = 2**21

# Architectures spell their sizes in many ways. The first pattern that matches a key gives its limit.
_MODEL_SIZES = {
    re.compile(r"(layers?|blocks|depths?)$"): 2**10,
    re.compile(r"(heads?|experts)$"): 2**14,
    re.compile(r"^vocab_size$|positions$|position_embeddings$"): 2**27,
    re.compile(r"(hidden|intermediate|head)_size$|_dim$|_rank$|^d_|^n_(embd|inner)$"): 2**20,
    re.compile(r"^(n|num)_|_size$"): 2**31,
}


def check_limit(name: str, value: float | None, limit: float) -> None:
    """Refuse a value over its limit. `name` is the config key or the flag."""
    if value is not None and value > limit:
        raise UsageError(f"{name}={reprlib.repr(value)} is over the limit of {limit:,}. Lower it.")


def check_model_sizes(config: Any, path: tuple[str, ...] = (), depth: int = 0) -> None:
    """Refuse a Hugging Face config whose sizes, at any depth, are too large even to build on meta."""
    if depth > MAX_NESTING:
        raise UsageError(f"The model's config is nested over the limit of {MAX_NESTING} levels.")
    if isinstance(config, dict):
        for key, value in config.items():
            check_model_sizes(value, (*path, str(key)), depth + 1)
    elif isinstance(config, list):
        for value in config:
            check_model_sizes(value, path, depth + 1)
    elif isinstance(config, int) and path:
        limit = next((limit for pattern, limit in _MODEL_SIZES.items() if pattern.search(path[-1])), None)
        if limit is not None:
            check_limit(f"The model's {'.'.join(path)}", config, limit)
