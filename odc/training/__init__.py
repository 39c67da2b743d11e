"""The trainer behind `odc train`."""

from odc.launch.signals import Stopped
from odc.training.config.tree import Config
from odc.training.optim import OPTIMIZERS, Optimizer
from odc.training.run import train

__all__ = ["OPTIMIZERS", "Config", "Optimizer", "Stopped", "train"]
