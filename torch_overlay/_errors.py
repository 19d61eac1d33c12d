class UnsupportedTorchError(RuntimeError):
    """The installed PyTorch lacks a function that the overlay hooks, or changed it."""
