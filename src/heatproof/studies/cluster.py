"""A study's jobs on Ray."""

from concurrent.futures import Future

from heatproof.runtime.cluster import Cluster
from heatproof.studies.jobs import Job
from heatproof.studies.store import JobStore
from heatproof.studies.work import run_job


class RayExecutor(Cluster):
    def submit(self, job: Job, store: JobStore) -> Future:
        return self.call(run_job, job, store).future()
