"""The time and the memory that an op takes."""
