"""Callbacks: what rank 0 does besides training, such as logging and early stopping."""

# ruff: noqa: F401  (for the rest of ODC: this package is not a public path)

from odc.training.callbacks import early_stopping, files, trackers  # They register entries.
from odc.training.callbacks.base import CALLBACKS, Callback, Request, Run
