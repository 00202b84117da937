"""Checks on what users bring, before any of it is loaded. Nothing here imports torch."""
