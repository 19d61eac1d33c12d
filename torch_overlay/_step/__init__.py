"""Watching whole training steps, and sharing one limit among their graphs."""
