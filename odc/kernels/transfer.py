"""Copying index arrays from the host to the device without waiting for it."""

import numpy as np
import torch


def send(values: np.ndarray, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    tensor = torch.from_numpy(values).to(dtype)
    # From pageable memory the copy would wait for the GPU, and the host would stop running ahead.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
