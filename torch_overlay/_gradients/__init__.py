"""Gradients that take no memory of their own: added in place, or known to be zero."""
