"""What lies behind ``explain()``."""
