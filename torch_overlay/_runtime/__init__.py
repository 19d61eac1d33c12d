"""Working beside the script: its backwards, its modes and its memory."""
