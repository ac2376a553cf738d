import pytest
import ray

import rollbox
from tests.cluster import rays
from tests.support.gpus import FakeGpus
from tests.support.timing import eventually

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::rollbox.WeakerIsolation")]


def test_only_assigned_gpus_are_used_and_a_share_goes_where_it_fits(tmp_path):
    small, large = FakeGpus(tmp_path / "s", 2, 16384), FakeGpus(tmp_path / "l", 1, 81920)
    with rays.cluster("--num-cpus=1", "--num-gpus=2", env=small.env) as cluster:
        with rollbox.ray.connect() as host:
            assert host.info().gpus == ()
            with pytest.raises(rollbox.Unsupported, match="gpus_per_node="):
                host.sandbox(gpus=1)
        cluster.worker("--num-cpus=1", "--num-gpus=1", env=large.env)
        eventually(lambda: len(ray.nodes()) == 2)
        rollbox.ray.shutdown()
        with rollbox.ray.connect(gpus_per_node=1) as host:
            eventually(lambda: host.info().machines == 2, 120)
            offered = {gpu.uuid for gpu in host.info().gpus}
            assert len(offered) == 2
            assert large.uuids[0] in offered
            eventually(lambda: ray.available_resources().get("GPU") == 1)
            first, second, third = (host.sandbox(gpu_memory=size) for size in ("10GiB", "10GiB", "40GiB"))
            assert first.devices[0].id in small.uuids
            assert second.devices[0].id == third.devices[0].id == large.uuids[0]
            with pytest.raises(rollbox.InvalidInput, match="can never fit"):
                host.sandbox(gpu_memory="100GiB")
        rollbox.ray.shutdown()
