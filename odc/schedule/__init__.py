"""Plans each step, and gives this rank its microbatches: whole samples, parts of split ones, or both."""

from odc.schedule.microbatch import Microbatch
from odc.schedule.scheduler import Scheduler
from odc.schedule.step import Step

__all__ = ["Microbatch", "Scheduler", "Step"]
