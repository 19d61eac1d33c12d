"""Choosing the way of each call of a pass, for the least time. It needs no torch."""
