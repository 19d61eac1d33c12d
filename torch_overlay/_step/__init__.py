"""Holding a step to the limit: following its schedule, and guarding it."""
