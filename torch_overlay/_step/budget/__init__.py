"""The arithmetic of sharing a limit among the runs of a pass."""
