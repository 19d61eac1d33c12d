"""The only code that knows PyTorch's private names."""
