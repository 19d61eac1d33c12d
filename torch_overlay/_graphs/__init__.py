"""A joint graph in, a plan out. It imports no other layer.

Its only state is two caches in ``rewrites/``, of parsed and of compiled tiles.
"""
