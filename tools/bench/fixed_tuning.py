"""Spares a benchmark the minutes in which fla and Liger try every setting of their kernels.

fla gets one setting for each kernel, the same on every side. They are among those that it would try on an
H100 for heads of 128, chosen by hand. Liger's experts, which only the peer has, still try a few.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated
from unittest.mock import patch

import typer

FixedTuningOption = Annotated[
    bool, typer.Option("--fixed-tuning", help="Give fla one setting for each kernel, and Liger a few.")
]

# For each kernel: its blocks, warps and stages.
_FLA: dict[str, tuple[dict[str, int], int, int]] = {
    "causal_conv1d_fwd_kernel": ({"BD": 64}, 4, 3),
    "causal_conv1d_bwd_kernel": ({"BD": 32}, 4, 3),
    "l2norm_fwd_kernel": ({"BT": 16}, 4, 3),
    "l2norm_bwd_kernel": ({"BT": 16}, 4, 3),
    "chunk_local_cumsum_scalar_kernel": ({}, 1, 3),
    "chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk": ({"BK": 64}, 1, 2),
    "chunk_gated_delta_rule_fwd_kernel_inter_solve": ({"BK": 64, "BV": 64}, 2, 2),
    "chunk_gated_delta_rule_fwd_kernel_wy": ({}, 4, 3),
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": ({"BV": 32}, 4, 3),
    "chunk_fwd_kernel_o": ({"BK": 128, "BV": 128}, 8, 3),
    "chunk_bwd_kernel_dv_local": ({}, 4, 3),
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": ({"BV": 32}, 4, 2),
    "chunk_gated_delta_rule_bwd_kernel_wy_dqkg": ({"BK": 64, "BV": 128}, 4, 2),
}


@contextmanager
def fixed_fla(is_wanted: bool) -> Iterator[None]:
    """For the processes that start inside, through fla's own files of settings."""
    with tempfile.TemporaryDirectory(prefix="odc-fla-") as folder:
        for kernel, (blocks, warps, stages) in _FLA.items():
            setting = {"kwargs": blocks, "num_warps": warps, "num_stages": stages, "num_ctas": 1}
            Path(folder, f"{kernel}.json").write_text(json.dumps({"default_config": setting}))
        with patch.dict(
            os.environ, {"FLA_CONFIG_DIR": folder, "FLA_CACHE_MODE": "default"} if is_wanted else {}
        ):
            yield


def narrow_liger() -> None:
    """Keep the largest blocks, and for those that have a choice, 3 or 4 stages."""
    from liger_kernel.ops import fused_moe_kernels
    from triton.runtime import Autotuner

    for kernel in (each for each in vars(fused_moe_kernels).values() if isinstance(each, Autotuner)):
        largest = max(tuple(each.kwargs.values()) for each in kernel.configs)
        if "BLOCK_H" in kernel.configs[0].kwargs:  # The sum over a token's experts, which few have 16 of.
            largest = (512, 4)
        kept = [each for each in kernel.configs if tuple(each.kwargs.values()) == largest]
        kernel.configs = [each for each in kept if each.num_stages in (3, 4)] or kept
