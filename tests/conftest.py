"""Keeps the tests, and the processes that they start, away from the user's own cache and tuning records."""

import os
import random
import tempfile
import zlib

import pytest

_cache_folder = tempfile.TemporaryDirectory(prefix="tenon-test-cache-")
os.environ["TENON_CACHE_DIR"] = _cache_folder.name
# Most tests are of the compiler, which a hit would skip. Those of the cache turn it on.
os.environ["TENON_CACHE"] = "off"
_records_folder = tempfile.TemporaryDirectory(prefix="tenon-test-records-")
os.environ["TENON_TUNING_DIR"] = _records_folder.name


def pytest_collection_modifyitems(items):
    """TEST_SAMPLE=1/3 runs the same third of the tests on every machine, and 2/3 another third."""
    part, _, parts = os.environ.get("TEST_SAMPLE", "1/1").partition("/")
    items[:] = [x for x in items if zlib.crc32(x.nodeid.encode()) % int(parts) == int(part) - 1]


@pytest.fixture
def choose_at_random(monkeypatch):
    """Makes the compiler take a tuner's options at random, in every kernel. Gives those that it took."""
    from jax_tenon.choices import options as choices
    from jax_tenon.compiler import compilation as compiler
    from jax_tenon.compiler.loops import tunable

    def start(seed):
        generator, taken, choose = random.Random(seed), [], choices.Choices.choose

        def choose_any(self, name, default, options):
            if name not in self.settings:
                wanted = generator.choice(options) if generator.random() < 0.6 else default
                self.settings = {**self.settings, name: wanted}
                taken.append((name, wanted))
            return choose(self, name, default, options)

        monkeypatch.setattr(choices.Choices, "choose", choose_any)
        monkeypatch.setattr(compiler, "tuned_by", lambda _: choices.tuned_by(choices.Tuning({}, {})))
        monkeypatch.setattr(tunable, "MIN_TUNED_STEPS", 0)
        return taken

    return start


@pytest.fixture(autouse=True)
def _random_choices(request):
    """With RANDOM_CHOICES=SEED, any test of results becomes a test of the tuner's options."""
    if seed := os.environ.get("RANDOM_CHOICES"):
        taken = request.getfixturevalue("choose_at_random")(seed + request.node.nodeid)
        yield
        print("Choices:", taken)
    else:
        yield
