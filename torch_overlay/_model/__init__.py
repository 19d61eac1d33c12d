"""Finding and running a model's blocks and its head, for the ``compile`` option."""
