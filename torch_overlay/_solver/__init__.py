"""The solver, in the two files that the patches take into PyTorch."""
