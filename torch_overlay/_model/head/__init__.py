"""Logits that are made only if they are read, and their loss in tiles."""
