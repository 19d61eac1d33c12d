"""What the overlay tells its user. Nothing here knows PyTorch."""
