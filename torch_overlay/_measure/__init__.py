"""Measuring what a pass holds, what a device has, and how quick it is."""
