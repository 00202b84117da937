"""The dashboard: HTML from the report's own templates, and one script that calls the REST API."""

from qatforge.service.dashboard.routes import router

__all__ = ["router"]
