"""Runs the contract of pools, and the cases for Ray alone, on one cluster. Takes pytest's flags."""

import os
import sys
import tempfile

import pytest
import ray

FILES = ["tests/workers/test_pool_contract.py", "tests/workers/ray_cases.py"]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        # Ray's sockets go here, and their paths must be short.
        os.environ["RAY_TMPDIR"] = folder
        cluster = ray.init(
            "local",
            num_cpus=6,
            resources={"licence": 1},
            object_store_memory=2**28,
            include_dashboard=False,
            log_to_driver=False,
        )
        os.environ["RAY_ADDRESS"] = cluster.address_info["gcs_address"]
        os.environ["POOL_UNDER_TEST"] = "RayWorkerPool"
        code = pytest.main(
            [*FILES, "-p", "no:cacheprovider", "--basetemp", f"{folder}/t", *sys.argv[1:]]
        )
        ray.shutdown()
    sys.exit(code)
