"""What a step would take, and what fits a device, without running it."""
