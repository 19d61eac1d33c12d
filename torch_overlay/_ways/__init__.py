"""The ways to run one call of a block, and to make again what it saved."""
