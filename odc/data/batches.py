"""Which samples make up each step."""

import numpy as np

from odc.errors import UsageError


class Batches:
    """Maps a step to sample indices. They depend on the seed and the step alone: resuming needs no state.

    With `starts_row`, as a `Dataset` has it, shuffling keeps the samples of a row together and in order.
    """

    def __init__(
        self, samples: int, batch_size: int, seed: int, shuffle: bool, starts_row: np.ndarray | None = None
    ) -> None:
        if samples < 1 or batch_size < 1:
            raise UsageError(f"samples={samples} and batch_size={batch_size} must both be at least 1.")
        self.steps_per_epoch = -(-samples // batch_size)
        self._samples = samples
        self._batch_size = batch_size
        self._seed = seed % 2**64
        self._shuffle = shuffle
        self._starts_row = starts_row
        self._epoch: int | None = None
        self._order = np.arange(samples)

    def __call__(self, step: int) -> np.ndarray:
        """The samples of `step`, which counts from 1. An epoch's last step may be short."""
        if step < 1:
            raise UsageError(f"Steps count from 1, got {step}.")
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        if self._shuffle and epoch != self._epoch:
            # NumPy promises the same raw stream in every release, but not the same `permutation`.
            keys = np.random.PCG64([self._seed, epoch]).random_raw(self._samples)
            if self._starts_row is not None:
                keys = keys[np.cumsum(self._starts_row) - 1]
            self._epoch, self._order = epoch, np.argsort(keys, kind="stable")
        return self._order[position * self._batch_size : (position + 1) * self._batch_size].copy()
