"""These tests need eight devices, which JAX can only be given before it starts. See `make test-sharding`."""

import os

collect_ignore_glob = [] if int(os.environ.get("JAX_NUM_CPU_DEVICES", 1)) >= 8 else ["*"]
