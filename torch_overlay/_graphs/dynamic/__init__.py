"""The range of dynamic sizes for which a plan holds, and its guards."""
