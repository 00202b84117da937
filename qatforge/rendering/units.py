"""Numbers as text. Each function takes None, for a figure that was not measured."""

import math
import time
from datetime import datetime

MISSING = "-"


def number(value: float | None, digits: int = 3) -> str:
    """To `digits` significant digits, with no exponent unless it is tiny or huge."""
    if value is None:
        return MISSING
    if not 1e-4 <= abs(value) < 1e7:
        return f"{value:.{digits}g}"
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value))))
    return f"{value:,.{decimals}f}"


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{share:.2%}"


def drop_unit(metric: str) -> str:
    return f"{'percent' if metric == 'perplexity' else 'points'} of {metric}"


def size(count: float | None) -> str:
    if count is None:
        return MISSING
    for unit, bytes_each in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= bytes_each:
            return f"{number(count / bytes_each)} {unit}"
    return f"{count:.0f} B"


def milliseconds(value: float | None) -> str:
    return MISSING if value is None else f"{number(value)} ms"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    minutes, rest = divmod(max(1, round(seconds)), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def roughly(seconds: float) -> str:
    """For an estimate, whose seconds would promise too much."""
    if seconds < 45:
        return "under a minute"
    minutes = max(1, round(seconds / 60))
    return f"about {minutes} min" if minutes < 100 else f"about {seconds / 3600:.1f} h"


def ago(moment: datetime | None) -> str:
    """Relative, so that it reads right in every time zone."""
    if moment is None:
        return MISSING
    seconds = time.time() - moment.timestamp()
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"
