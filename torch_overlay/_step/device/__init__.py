"""How much of a device a step may use, and how its allocator is set up."""
