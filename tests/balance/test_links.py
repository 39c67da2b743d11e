"""The link model, on cases small enough to work out on paper."""

import dataclasses
import math

import pytest

from odc.balance.simulate.links import Cluster, Estimate, Link, ModelSize, Scheme, estimate, memory, recommend
from odc.errors import UsageError

FREE = Link(math.inf)
# 200 bytes of weights, of which the layers are 160. A microbatch gathers 360.
MODEL = ModelSize(layers=4, layer_parameters=20, root_parameters=20)
SLOW = Cluster(4, 2, FREE, Link(100), overlap=0)
FULL, CACHED, HYBRID = Scheme(), Scheme(cache_bytes=math.inf), Scheme(by_host=True)
FSDP2, HSDP = Scheme(collective=True), Scheme(collective=True, by_host=True)
RESIDENT = Scheme(collective=True, resident=True)
EVEN = [[1.0, 1.0]] * 4


@pytest.mark.parametrize(
    ("scheme", "nbytes"),
    [
        (FULL, 4 * (360 + 200) / 2),
        (CACHED, 100 + 4 * 100),
        (Scheme(cache_bytes=40), 40 + 4 * (280 - 2 * 40)),
        (HYBRID, (200 + 400) / 2),
        (Scheme(by_host=True, sum_itemsize=2), (200 + 200) / 2),
        (FSDP2, 2 * (360 + 400) * 3 / 4),
        (RESIDENT, (200 + 400) * 3 / 4),
        (HSDP, 400),
    ],
)
def test_without_overlap_a_step_is_its_computation_plus_its_bytes(scheme, nbytes):
    result = estimate(scheme, [EVEN], MODEL, SLOW)
    assert (result.link_bytes, result.seconds) == pytest.approx((nbytes, 2 + nbytes / 100))


@pytest.mark.parametrize("per_host", [1, 2, 4])
def test_free_links_leave_the_waits_of_each_layout(per_host):
    work, cluster = [[3.0, 1.0], [1.0, 2.0], [], [1.0, 1.0, 1.0]], Cluster(4, per_host, FREE, FREE)
    layouts = (FULL, CACHED, HYBRID, RESIDENT, FSDP2, HSDP)
    seconds = [estimate(scheme, [work], MODEL, cluster).seconds for scheme in layouts]
    assert seconds == pytest.approx([4, 4, 4, 4, 6, {1: 4, 2: 5, 4: 6}[per_host]])


def test_a_rank_has_the_link_to_itself_once_its_neighbour_is_done():
    assert estimate(FULL, [[[1.0, 1.0], [1.0], [], []]], MODEL, SLOW).seconds == pytest.approx(2 + 3 * 2.8)


def test_overlap_hides_all_but_one_unit_and_never_hybrids_exchange():
    work, cluster = [[100.0]] * 4, dataclasses.replace(SLOW, overlap=1)
    seconds = [estimate(scheme, [work], MODEL, cluster).seconds - 100 for scheme in (FSDP2, FULL, HYBRID)]
    assert seconds == pytest.approx([5.7 / 5, 2 / 5 + 3.6, 3])


def test_latency_is_paid_for_each_transfer():
    cluster = Cluster(4, 2, FREE, Link(math.inf, 1.0), overlap=0)
    seconds = [estimate(scheme, [EVEN], MODEL, cluster).seconds - 2 for scheme in (FULL, HYBRID)]
    assert seconds == pytest.approx([2 * 14 * 2, 2 * 5])


def test_memory_differs_by_the_copies_that_a_layout_keeps():
    full = memory(FULL, MODEL, SLOW)
    assert memory(CACHED, MODEL, SLOW) - full == pytest.approx(100 / 2)
    assert memory(HYBRID, MODEL, SLOW) - full == pytest.approx(600 / 2 + 400 / 4 - 600 / 4)
    assert memory(HSDP, MODEL, SLOW) - memory(FSDP2, MODEL, SLOW) == pytest.approx(1600 / 2 - 1600 / 4)


@pytest.mark.parametrize(
    ("hybrid_seconds", "limit", "choice"),
    [(5, 30, "hybrid"), (9.9, 30, "full"), (5, 15, "full"), (5, 5, None)],
)
def test_the_recommendation_is_fast_and_fits(hybrid_seconds, limit, choice):
    estimates = {"hybrid": Estimate(hybrid_seconds, 0, 20), "full": Estimate(10, 0, 10)}
    assert recommend(estimates, dataclasses.replace(SLOW, memory=limit)) == choice


def test_hosts_must_be_whole():
    with pytest.raises(UsageError, match="6 ranks do not make whole hosts of 4"):
        Cluster(6, 4, FREE, FREE)
