"""Files to token rows with loss masks."""

from odc.data.batches import Batches
from odc.data.dataset import IGNORE, Dataset, Pair, Prompt, Sample
from odc.data.load import load_dataset
from odc.data.options import DataOptions
from odc.data.report import Report
from odc.data.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "IGNORE",
    "Batches",
    "DataOptions",
    "Dataset",
    "Pair",
    "Prompt",
    "Report",
    "Sample",
    "Tokenizer",
    "load_dataset",
    "load_tokenizer",
]
