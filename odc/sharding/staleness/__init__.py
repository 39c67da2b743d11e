"""Bounded staleness: what `attach(staleness=s)` gives. Nothing here runs at 0.

Step t reads the weights after update t - 1 - s, and its gradient makes update t. The training thread runs the
microbatches, and a second thread on each rank does all that ends a synchronous step: it settles the sums,
updates the shards, and publishes them. So only those threads ever meet. docs/staleness.md has the protocol.
"""

# ruff: noqa: F401  (for the rest of ODC: this package is not a public path)

from odc.sharding.staleness.engine import StaleEngine, attach_stale
