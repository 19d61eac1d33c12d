"""Connecting the core to a stock PyTorch."""
