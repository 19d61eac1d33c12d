"""A joint graph in, a plan out. It keeps no state and imports no other layer."""
