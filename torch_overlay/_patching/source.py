"""A digest of the overlay's own code, for cache keys."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
