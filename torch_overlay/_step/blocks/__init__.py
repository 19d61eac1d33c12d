"""Holding a step to the limit, by what its blocks keep for their backward."""
