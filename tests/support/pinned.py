"""A pytest plugin that keeps each worker on its own core: `PYTEST_PLUGINS=tests.support.pinned`.

With a worker on every core, the threads of XLA and OpenBLAS only get in the other workers' way.
"""

import os

if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(worker.removeprefix("gw")) % len(cores)]])
