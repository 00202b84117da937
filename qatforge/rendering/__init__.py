"""A report as people read it. The terminal, the pages and the dashboard share these tables."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qatforge.rendering.pages import write_pages
else:

    def __getattr__(name: str) -> object:
        """On first use, since `qatforge run --help` imports this package."""
        if name != "write_pages":
            raise AttributeError(name)
        from qatforge.rendering.pages import write_pages

        return write_pages


__all__ = ["write_pages"]
