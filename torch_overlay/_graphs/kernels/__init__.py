"""What a Triton kernel does, read from its source with no compile."""
