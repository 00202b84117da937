"""Pages that cost the same however many rows there are."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from qatforge.service.database import Query, Row


class Window(NamedTuple):
    limit: int = 50
    after: str | None = None


def read_page(
    connection: sa.Connection, query: Query, window: Window
) -> tuple[Sequence[Row], str | None]:
    """The newest rows that are older than the cursor, and the next cursor."""
    ids = query.selected_columns.id
    if window.after:
        query = query.where(ids < window.after)
    rows = connection.execute(query.order_by(ids.desc()).limit(window.limit + 1)).all()
    return rows[: window.limit], rows[window.limit - 1].id if len(rows) > window.limit else None
