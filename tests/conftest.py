"""Keeps the tests, and the processes that they start, away from the user's own cache."""

import os
import tempfile

_cache_folder = tempfile.TemporaryDirectory(prefix="tenon-test-cache-")
os.environ["TENON_CACHE_DIR"] = _cache_folder.name
# Most tests are of the compiler, which a hit would skip. Those of the cache turn it on.
os.environ["TENON_CACHE"] = "off"
