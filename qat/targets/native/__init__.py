"""The `torch` target: packed codes of any format, for `qat.load`."""
