"""Chooses a kernel by predicted cost. Nothing here names a kernel or starts a timer."""
