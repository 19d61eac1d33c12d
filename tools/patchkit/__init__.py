"""The parts of tools/make_patch.py."""
