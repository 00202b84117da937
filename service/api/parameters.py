"""Query parameters that several routes share."""

from typing import Annotated

from fastapi import Depends, Query

from qatforge.service.paging import Window


async def _window(
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    after: Annotated[str, Query(pattern=r"^[a-z0-9_]{0,64}$", description="A page's `next`.")] = "",
) -> Window:
    return Window(limit, after)


Paged = Annotated[Window, Depends(_window)]
