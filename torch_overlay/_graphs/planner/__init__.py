"""Planning for peak memory: plain data in, a plan out."""
