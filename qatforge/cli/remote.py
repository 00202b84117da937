"""A job on a service: upload, follow, download."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from qatforge.cli.folder import open_folder
from qatforge.cli.order import Order
from qatforge.cli.progress import Progress
from qatforge.client import Client, Job, JobFailed, NotFound, Unreachable
from qatforge.errors import Interrupted
from qatforge.report import Report


def run_there(order: Order, client: Client, progress: Progress) -> Report:
    progress.show("Checking the inputs")
    is_alive = partial(_is_alive, client)
    with open_folder(order.out, order.identity(), is_alive) as folder:
        if report := folder.result():
            progress.say(f"{order.out} already holds this job's result.")
            return report
        if (earlier := folder.state.remote_id) and is_alive(earlier):
            job, verb = client.job(earlier), "Picking up"
        else:
            folder.remember(remote_id=None)
            try:
                job = client.submit(
                    order.model, order.data, order.eval, spec=order.spec, progress=progress.upload
                )
            except KeyboardInterrupt:
                raise Interrupted("Run the same command again to go on with the upload.") from None
            folder.remember(remote_id=job.id)
            verb = "Submitted"
        progress.finish()
        progress.say(f"{verb} job {job.id} at {client.url}.")
        try:
            with leaving(job, client):
                follow(job, progress)
                job.download(folder.staging, overwrite=True, progress=progress.download)
        except JobFailed:
            folder.remember(remote_id=None)
            raise
        return folder.publish()


def follow(job: Job, progress: Progress) -> Report:
    if job.status == "queued":
        progress.show("Waiting for a worker")
    for event in job.events():
        progress.event(event)
    return job.report


@contextmanager
def leaving(job: Job, client: Client) -> Iterator[None]:
    """Say how to get back to the job, if the user or the network cuts us off from it."""
    back = f"Job {job.id} stays on the service. Run the same command again to pick it up"
    try:
        yield
    except KeyboardInterrupt:
        cancel = shlex.join(["qatforge", "jobs", "cancel", job.id, "--url", client.url])
        raise Interrupted(f"{back}, or end it with:\n  {cancel}") from None
    except Unreachable as error:
        raise Unreachable(f"{error} {back}.", error.status) from error


def _is_alive(client: Client, job_id: str) -> bool:
    try:
        return client.job(job_id).status not in ("failed", "cancelled")
    except NotFound:
        return False
