import time

import pytest


@pytest.fixture(scope="module")
def cluster():
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ) as started:
        yield started


@pytest.fixture
def pause(cluster):
    """A function that lowers some workers' limit, so that Dask's own monitor pauses them."""

    def limit(dask_worker, share):
        dask_worker.memory_manager.memory_pause_fraction = share

    def pausing(count):
        chosen = list(client.nthreads())[:count]
        client.run(limit, share=1e-6, workers=chosen)
        while set(
            client.run(lambda dask_worker: dask_worker.status.name, workers=chosen).values()
        ) != {"paused"}:
            time.sleep(0.01)

    with cluster.get_client() as client:
        client.wait_for_workers(2)
        try:
            yield pausing
        finally:
            client.run(limit, share=0.8)
