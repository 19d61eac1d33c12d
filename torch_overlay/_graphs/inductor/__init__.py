"""Asking Inductor what a plan would take, and keeping it from undoing the plan."""
