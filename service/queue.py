"""The durable queue, which is DBOS.

It holds tickets: each lets one worker make one attempt at a job. The job's own row says which
ticket is valid, so a spent or repeated ticket is harmless, and a job is put back by issuing a new
one in the transaction that ends its attempt.
"""

from collections.abc import Callable
from typing import NamedTuple

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions

from qatforge.service.database import Database
from qatforge.service.tables import jobs, new_id

# Tickets outlive an upgrade only while these stay as they are.
APPLICATION, VERSION, QUEUE, WORKFLOW = "qatforge", "1", "jobs", "attempt"
TAKEN = ["PENDING", "SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]


class Ticket(NamedTuple):
    id: str
    job: str


class Taken(NamedTuple):
    ticket: Ticket
    holder: str | None
    """The worker that has taken it and not yet finished with it."""
    since: float


class Queue:
    def __init__(self, database: Database) -> None:
        self.url = database.url.render_as_string(hide_password=False)
        self.client = DBOSClient(
            system_database_engine=database.engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            retry_connection_errors=False,
            lazy=True,
        )

    def migrate(self) -> None:
        DBOS.migrate(self.url)
        self.client.register_queue(
            QUEUE,
            worker_concurrency=1,
            partition_worker_concurrency=1,
            polling_interval_sec=0.25,
            on_conflict="always_update",
        )

    def issue(self, connection: sa.Connection, job: str, delay: float = 0) -> None:
        """Queue the job, and void any ticket that it had."""
        ticket = f"{job}:{new_id('ticket')}"
        row = connection.execute(
            jobs.update()
            .where(jobs.c.id == job)
            .values(status="queued", ticket=ticket, worker=None)
            .returning(jobs.c.tenant, jobs.c.priority, jobs.c.attempts)
        ).one()
        options: EnqueueOptions = {
            "workflow_name": WORKFLOW,
            "queue_name": QUEUE,
            "workflow_id": ticket,
            "app_version": VERSION,
            "queue_partition_key": row.tenant,
            # The lowest goes first. Among equals, a job that has begun goes before the rest.
            "priority": 1000 - 2 * row.priority - bool(row.attempts),
        }
        if delay:
            options["delay_seconds"] = delay
        self.client.enqueue_in_transaction(connection, options, ticket, job)

    def withdraw(self, ticket: str) -> None:
        self.client.cancel_workflow(ticket)

    def taken(self) -> list[Taken]:
        """The oldest of the tickets that no longer wait in the queue."""
        return [
            Taken(
                Ticket(flow.workflow_id, flow.workflow_id.partition(":")[0]),
                flow.executor_id if flow.status == "PENDING" else None,
                (flow.updated_at or 0) / 1000,
            )
            for flow in self.client.list_workflows(
                status=TAKEN, load_input=False, load_output=False, limit=2000
            )
        ]

    def forget(self, tickets: list[str]) -> None:
        if tickets:
            self.client.delete_workflows(tickets)

    def listen(self, worker: str, take: Callable[[Ticket], None]) -> None:
        """Call `take` from another thread, with one ticket at a time. Once in a process."""
        DBOS(
            config={
                "name": APPLICATION,
                "system_database_url": self.url,
                "executor_id": worker,
                "application_version": VERSION,
                "serializer": DBOSPortableJSONSerializer(),
                "enable_otlp": False,
                "log_level": "WARNING",
                "sys_db_pool_size": 4,
                "use_listen_notify": False,
                "run_migrations": False,
            }
        )

        @DBOS.workflow(name=WORKFLOW)
        def attempt(ticket: str, job: str) -> None:
            take(Ticket(ticket, job))

        DBOS.listen_queues([QUEUE])
        DBOS.launch()
