"""Running a model's repeated blocks, compiled or checkpointed."""
