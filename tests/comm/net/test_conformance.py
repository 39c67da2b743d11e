"""The back ends on one host, over loopback. Each transport suite ends its ranks, so it comes last."""

import pytest

from odc.comm import conformance
from odc.comm.net import Mpi, Nixl
from tests.comm.net.helpers import PretendHosts, listening_addresses, needs_mpi, needs_nixl
from tests.schedule.test_exchange import errors_on_forests
from tests.sharding.test_gradients import train


class Training(conformance.AccumulatorSuite):
    steps = 100

    def test_training_matches_one_process(self, pool):
        pool.run(train, self.device, {"transport": self.transport, "reduce": "mean"})

    def test_split_samples_match_one_process(self, pool):
        assert 0 < max(pool.run(errors_on_forests, self.device, self.transport, count=10)) < 1e-5

    def test_only_loopback_is_listened_on(self, pool):
        assert self.run(pool, listens) == [{"127.0.0.1"}] * pool.size


def listens(connection):
    return listening_addresses()


@needs_nixl
class ByNixl:
    transport = Nixl()

    @pytest.fixture
    def pool(self, ranks):
        return ranks(self.ranks, self.device)


class Mixed(ByNixl):
    """Mapped memory beside the path that GPU memory takes, in chunks that divide nothing evenly."""

    transport = PretendHosts(staging=True, chunk_bytes=150_001)


@needs_mpi
class ByMpi:
    transport = Mpi()

    @pytest.fixture
    def pool(self, mpi_ranks):
        return mpi_ranks[self.device]


@pytest.mark.gpu
class OnGpu:
    device = "cuda"


class TestNixlSums(ByNixl, Training): ...


class TestMixedSums(Mixed, Training): ...


class TestNixl(ByNixl, conformance.TransportSuite): ...


class TestMixed(Mixed, conformance.TransportSuite): ...


class TestMpiSums(ByMpi, Training): ...


class TestMpi(ByMpi, conformance.TransportSuite): ...


class TestNixlSumsOnGpu(OnGpu, TestNixlSums): ...


class TestMixedSumsOnGpu(OnGpu, TestMixedSums): ...


class TestNixlOnGpu(OnGpu, TestNixl): ...


class TestMixedOnGpu(OnGpu, TestMixed): ...


class TestMpiSumsOnGpu(OnGpu, TestMpiSums): ...


class TestMpiOnGpu(OnGpu, TestMpi): ...
