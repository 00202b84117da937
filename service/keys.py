"""API keys. A key is 256 random bits, so one round of SHA-256 is enough to store it safely."""

import hashlib
import hmac
import re
import secrets
import time

import sqlalchemy as sa

from qatforge.errors import InputError
from qatforge.resources import Key
from qatforge.service.backend import Backend
from qatforge.service.tables import keys

DEFAULT_TENANT = "default"


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def cookie_for(secret: str) -> str:
    """A browser's read-only pass. It ends with its key, and the key cannot be found from it."""
    return hmac.new(secret.encode(), b"read-only", "sha256").hexdigest()


def create_key(connection: sa.Connection, tenant: str) -> tuple[Key, str]:
    if not re.fullmatch(r"[A-Za-z0-9][\w.@-]{0,63}", tenant, re.ASCII):
        raise InputError(
            f"{tenant[:80]!r} cannot name a tenant. Use at most 64 letters, digits and _ . @ -"
        )
    secret = f"qf_{secrets.token_urlsafe(32)}"
    row = connection.execute(
        keys.insert()
        .values(
            id=f"key_{secrets.token_hex(6)}",
            tenant=tenant,
            secret_hash=_hash(secret),
            cookie_hash=_hash(cookie_for(secret)),
            created=time.time(),
        )
        .returning(keys)
    ).one()
    return Key.model_validate(row._asdict()), secret


def create_first_key(backend: Backend) -> str | None:
    with backend.ledger.change(DEFAULT_TENANT) as change:
        if any_key(change.connection):
            return None
        return create_key(change.connection, DEFAULT_TENANT)[1]


def list_keys(connection: sa.Connection) -> list[Key]:
    rows = connection.execute(keys.select().order_by(keys.c.created))
    return [Key.model_validate(row._asdict()) for row in rows]


def revoke_key(connection: sa.Connection, key_id: str) -> Key:
    row = connection.execute(
        keys.update()
        .where(keys.c.id == key_id)
        .values(revoked=sa.func.coalesce(keys.c.revoked, time.time()))
        .returning(keys)
    ).first()
    if row is None:
        raise InputError("No key has that id. `qatforge keys list` shows the ids.")
    return Key.model_validate(row._asdict())


def any_key(connection: sa.Connection) -> bool:
    """Revoked keys count, so that revoking the last one does not open the service."""
    return connection.scalar(sa.select(keys.c.id).limit(1)) is not None


def tenant_of(connection: sa.Connection, secret: str, *, cookie: bool = False) -> str | None:
    column = keys.c.cookie_hash if cookie else keys.c.secret_hash
    tenant: str | None = connection.scalar(
        sa.select(keys.c.tenant).where(column == _hash(secret), keys.c.revoked.is_(None))
    )
    return tenant
