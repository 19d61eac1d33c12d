"""The command line, and the models and the probe of its demo."""
