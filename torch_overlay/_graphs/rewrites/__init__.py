"""Changing a joint graph, so that a lower plan exists."""
