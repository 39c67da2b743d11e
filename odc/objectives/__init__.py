"""What is optimized."""

from odc.objectives import dpo, grpo, maths, sft  # noqa: F401  (they register their entries)
from odc.objectives.base import OBJECTIVES, Batch, Feed, Objective, Packer, Services, Task
from odc.objectives.rewards import REWARDS, Answer, Reward, reward_function

__all__ = [
    "OBJECTIVES",
    "REWARDS",
    "Answer",
    "Batch",
    "Feed",
    "Objective",
    "Packer",
    "Reward",
    "Services",
    "Task",
    "reward_function",
]
