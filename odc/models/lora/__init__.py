"""Low-rank adapters (arXiv 2106.09685) that compute, and are saved, as PEFT's are."""

# ruff: noqa: F401  (for the rest of ODC: this package is not a public path)

from odc.models.lora.adapters import Adapter, Adapters
from odc.models.lora.options import Lora
from odc.models.lora.saved import SavedAdapter
from odc.models.lora.sites import Site
