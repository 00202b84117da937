"""Alembic revisions of the catalogue and of the layout of blobs."""
