"""Measuring what a pass holds, without disturbing the script."""
