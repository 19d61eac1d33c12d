"""Why a call of a block is not compiled."""


class CannotCompile(Exception):
    """Says why the kind stays eager."""


class NotCompiled(Exception):
    """Says why this call is eager. Nothing of the block has run."""
