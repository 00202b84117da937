"""The catalogue's tables. A change here needs a revision in migrations/versions."""

import secrets
import time
from typing import Any

import sqlalchemy as sa

metadata = sa.MetaData()


def new_id(kind: str) -> str:
    """Ids sort by age, so an id is also the cursor of a page."""
    return f"{kind}_{time.time_ns() // 1000:014x}{secrets.token_hex(5)}"


def _required(name: str, type_: type[sa.types.TypeEngine[Any]]) -> sa.Column[Any]:
    return sa.Column(name, type_, nullable=False)


def _job_key() -> sa.Column[str]:
    return sa.Column("job", sa.Text, sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)


tenants = sa.Table(
    "tenants",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    _required("stored_bytes", sa.BigInteger),
)

keys = sa.Table(
    "keys",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    _required("tenant", sa.Text),
    _required("secret_hash", sa.Text),
    _required("cookie_hash", sa.Text),
    _required("created", sa.Double),
    sa.Column("revoked", sa.Double),
    sa.Index("keys_by_secret", "secret_hash", unique=True),
    sa.Index("keys_by_cookie", "cookie_hash", unique=True),
)

# One row for each object in the store, written before the object is.
blobs = sa.Table(
    "blobs",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    _required("tenant", sa.Text),
    _required("size", sa.BigInteger),
    sa.Column("sha256", sa.Text),
    _required("state", sa.Text),  # new, held or dead
    _required("touched", sa.Double),
    sa.Index("blobs_by_content", "tenant", "sha256"),
    sa.Index("blobs_by_state", "state", "touched"),
)

# What holds each blob: an upload, an asset or a job.
files = sa.Table(
    "files",
    metadata,
    sa.Column("owner", sa.Text, primary_key=True),
    sa.Column("role", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("blob", sa.Text, sa.ForeignKey("blobs.key"), nullable=False),
    sa.Index("files_by_blob", "blob"),
)

uploads = sa.Table(
    "uploads",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    _required("tenant", sa.Text),
    _required("sha256", sa.Text),
    _required("size", sa.BigInteger),
    _required("touched", sa.Double),
    sa.Index("uploads_by_content", "tenant", "sha256", unique=True),
)

assets = sa.Table(
    "assets",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    _required("tenant", sa.Text),
    _required("kind", sa.Text),
    _required("name", sa.Text),
    _required("digest", sa.Text),
    _required("created", sa.Double),
    sa.Index("assets_by_kind", "tenant", "kind", "id"),
    sa.Index("assets_by_content", "tenant", "digest", unique=True),
)

workers = sa.Table(
    "workers",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    _required("beat", sa.Double),
)

jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    _required("tenant", sa.Text),
    _required("name", sa.Text),
    _required("status", sa.Text),
    _required("priority", sa.Integer),
    sa.Column("idempotency", sa.Text),
    sa.Column("ticket", sa.Text),
    sa.Column("worker", sa.Text),
    _required("attempts", sa.Integer),
    _required("failures", sa.Integer),
    _required("events", sa.Integer),
    sa.Column("stage", sa.Text),
    sa.Column("step", sa.BigInteger),
    sa.Column("total", sa.BigInteger),
    sa.Column("error", sa.Text),
    sa.Column("fault", sa.Text),
    sa.Column("model_revision", sa.Text),
    _required("created", sa.Double),
    sa.Column("started", sa.Double),
    sa.Column("finished", sa.Double),
    # JSON. The report comes last, so that SQLite reads the rest of a row without it.
    _required("request", sa.Text),
    sa.Column("summary", sa.Text),
    sa.Column("report", sa.Text),
    sa.Index("jobs_by_tenant", "tenant", "id"),
    sa.Index("jobs_by_status", "status", "tenant", "id"),
    sa.Index("jobs_by_idempotency", "idempotency", unique=True),
)

events = sa.Table(
    "events",
    metadata,
    _job_key(),
    sa.Column("number", sa.Integer, primary_key=True),
    _required("body", sa.Text),
)

log_chunks = sa.Table(
    "log_chunks",
    metadata,
    _job_key(),
    sa.Column("attempt", sa.Integer, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    _required("text", sa.Text),
)
