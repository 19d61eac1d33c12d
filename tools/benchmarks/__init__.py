"""Models, peers and reports for the benchmark commands."""
