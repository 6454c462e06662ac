"""What only the Ray pool does. `programs/ray_suite.py` runs it, on a cluster with one licence."""

import os

import pytest
import ray

from orbit_lite.errors import InvalidArgumentError, WorkerError
from orbit_lite.workers import RayWorkerPool, _ray
from tests.programs.pool_tasks import PATIENCE, Worker, meet, noted, until

LICENCE = {"resources": {"licence": 1}}


def test_actors_get_their_options_and_those_without_room_wait_with_a_warning(caplog, monkeypatch):
    def look():
        return ray.get_runtime_context().get_assigned_resources(), os.environ["MKL_NUM_THREADS"]

    options = {**LICENCE, "runtime_env": {"env_vars": {"MKL_NUM_THREADS": "3"}}}
    with RayWorkerPool(Worker, 2, actor_options=options, placement_timeout=PATIENCE) as pool:
        assert pool.submit("run", look).result(PATIENCE) == ({"CPU": 1, "licence": 1}, "3")
        assert "Ray has room for 1 of 2 workers" in caplog.text
        monkeypatch.setattr(_ray, "_WARN_SECONDS", 0)
        with pytest.raises(WorkerError, match=r"placement_timeout=0.1 .*'licence': 1"):
            RayWorkerPool(Worker, 1, actor_options=LICENCE, placement_timeout=0.1)
        assert "Ray has room for 0 of 1 workers" in caplog.text
    assert ray.is_initialized()
    until(lambda: ray.available_resources().get("licence") == 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_restarts": 1}, "decides itself"),
        ({"cpus": 1}, "cpus"),
        ({"num_cpus": -1}, "num_cpus"),
    ],
)
def test_bad_actor_options_are_refused(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        RayWorkerPool(Worker, 1, actor_options=options)


def test_a_cluster_that_cannot_grow_refuses_an_actor_that_never_fits():
    room = _ray._Room({"resources": {"licence": 2}}, 1, PATIENCE)
    with pytest.raises(InvalidArgumentError, match=r"needs \{'licence': 2\}.*\{'licence': 1.0\}"):
        room.check_size(can_grow=False)


def test_shutting_ray_down_fails_an_open_pool(tmp_path):
    """It comes last, since it takes the cluster with it."""
    with RayWorkerPool(Worker, 1, threads_per_worker=3) as pool:
        assert pool.submit("run", os.getenv, "OMP_NUM_THREADS").result(PATIENCE) == "3"
        future = pool.submit("run", meet, tmp_path / "log", 2)
        until(lambda: noted(tmp_path / "log"))
        ray.shutdown()
        with pytest.raises(WorkerError, match="Ray was shut down while the pool was open"):
            future.result(PATIENCE)
    assert not ray.is_initialized()
