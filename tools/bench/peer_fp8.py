"""The peer in FP8: transformers with Liger, and with torchao's float8 in blocks under `torch.compile`."""

import dataclasses
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from odc.kernels.fp8.cast import MULTIPLE
from tools.bench.peer_transformers import Peer

# torchao's own rule for the recipe `tensorwise`: in a layer this small, casts cost more than products gain.
_FEW_INPUTS, _FEW_OUTPUTS = 4096, 1024


class Float8Peer(Peer):
    """`setting` is a recipe of torchao's, or `liger`. All blocks share the code that is compiled for one.

    With a recipe, Liger keeps only the head, so that the compiler can fuse the casts with the norms and the
    activation. With `liger` it keeps those too, under the recipe `tensorwise`.
    """

    def __init__(self, config: Any, folder: Path | None, device: torch.device, setting: str) -> None:
        from torchao.float8 import convert_to_float8_training

        on_gpu, is_recipe = device.type == "cuda", setting != "liger"
        liger = dict.fromkeys(("rope", "rms_norm", "swiglu") if on_gpu and is_recipe else (), False)
        super().__init__(config, folder, device, **liger)
        recipe = _recipe(setting if is_recipe else "tensorwise", emulates=not on_gpu)
        for block in self._model.get_decoder().layers:
            convert_to_float8_training(block, config=recipe, module_filter_fn=partial(_gains, on_gpu))
            if on_gpu:
                block.compile(dynamic=False)


@cache  # Compiled code holds only for the same object.
def _recipe(name: str, emulates: bool) -> Any:
    """As in ODC, the products for the inputs' gradients accumulate fast, which is not torchao's default."""
    from torchao.float8 import Float8GemmConfig, Float8LinearConfig

    recipe, fast = Float8LinearConfig.from_recipe_name(name), Float8GemmConfig(use_fast_accum=True)
    return dataclasses.replace(recipe, gemm_config_grad_input=fast, emulate=emulates)


def _gains(on_gpu: bool, layer: nn.Module, _: str) -> bool:
    outputs, inputs = layer.get_parameter("weight").shape
    is_small = on_gpu and inputs <= _FEW_INPUTS and outputs <= _FEW_OUTPUTS
    return not (is_small or inputs % MULTIPLE or outputs % MULTIPLE)
