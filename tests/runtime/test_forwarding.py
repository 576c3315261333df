"""A forwarding backend over another PJRT library: OpenXLA's own, for CPUs."""

import jax
import pytest

BACKEND = """
import os, pathlib, importlib.metadata
from jax_tenon.forwarding import ForwardingBackend, Rewritten, parse_module
from jax_tenon.jax_bridge import registration

class Swapping(ForwardingBackend):
    name = "swap"

    def missing_hardware(self):
        return os.environ.get("MISSING")

    def library(self):
        wheel = importlib.metadata.distribution("xla-cpu-pjrt")
        found = wheel.locate_file("xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so")
        return pathlib.Path(os.environ.get("LIBRARY", found))

    def cache_key(self):
        return os.environ.get("INSTEAD", "multiply")

    def rewrite(self, code, device_kind):
        print("rewriting for", device_kind)
        text = str(parse_module(code))
        if "stablehlo.sine" in text:
            raise ValueError("no sines")
        if "stablehlo.cosine" in text:
            raise KeyboardInterrupt
        if "stablehlo.add" not in text or "FAILING" in os.environ:
            return Rewritten(code, temporary="FAILING" in os.environ)
        return Rewritten(text.replace("stablehlo.add", "stablehlo." + self.cache_key()).encode())

registration.register(Swapping())
x, y = np.float32(3), np.float32(4)
"""
ADD = "print(jax.jit(lambda x, y: x + y)(x, y))\n"


@pytest.fixture
def forward(run_python):
    return lambda script, **settings: run_python(BACKEND + script, JAX_PLATFORMS="tenon_swap", **settings)


def test_what_matches_is_rewritten_and_all_else_passes_through(forward):
    done = forward(f"""{ADD}
print(jax.jit(lambda x, y: x - y)(x, y), jax.jit(jnp.sin)(np.float32(0)))
client = jax.devices()[0].client
print(client.platform, "tenon_swap" in client.platform_version, client.pjrt_c_api_minor_version)
donated = jax.device_put(np.ones((2, 3), np.float32))
print(jax.jit(lambda x: -x, donate_argnums=0)(donated).format.layout.major_to_minor, donated.is_deleted())
""")
    lines = [line for line in done.stdout.splitlines() if line != "rewriting for cpu"]
    assert lines == ["12.0", "-1.0 0.0", "cpu True 81", "(0, 1) True"]
    assert "could not rewrite a program, and forwards it as it is: ValueError('no sines')" in done.stderr


def test_the_original_is_compiled_if_the_library_refuses_the_rewrite(forward):
    done = forward(ADD, INSTEAD="nonsense")
    assert done.stdout.endswith("7.0\n")
    assert "refused a rewritten program, and compiled the original" in done.stderr


def test_the_cache_covers_the_rewrite(forward, tmp_path):
    caches = {"TENON_CACHE": "on", "TENON_CACHE_DIR": str(tmp_path / "cache")}
    version = "print(repr(jax.devices()[0].client.platform_version))"
    first, again, other = (
        forward(ADD + version, INSTEAD=op, **caches).stdout.splitlines()
        for op in ("multiply", "multiply", "subtract")
    )
    assert (first[:2], other[:2]) == (["rewriting for cpu", "12.0"], ["rewriting for cpu", "-1.0"])
    assert again == first[1:]
    assert other[2] != first[2]  # which keys JAX's own cache


def test_a_rewrite_that_failed_is_tried_again(forward, tmp_path):
    caches = {"TENON_CACHE": "on", "TENON_CACHE_DIR": str(tmp_path / "cache")}
    assert forward(ADD, FAILING="1", **caches).stdout == "rewriting for cpu\n7.0\n"
    assert forward(ADD, **caches).stdout == "rewriting for cpu\n12.0\n"


@pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="Ctrl-C reaches the caller, not the compiling thread"
)
def test_an_interrupted_rewrite_compiles_nothing(forward):
    done = forward(f"""
try:
    jax.jit(jnp.cos).lower(x).compile()
except KeyboardInterrupt:
    print("interrupted")
{ADD}""")
    assert done.stdout.split("rewriting for cpu\n") == ["", "interrupted\n", "12.0\n"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"MISSING": "No chip here.", "LIBRARY": "/absent.so"}, "No chip here."),
        ({"LIBRARY": "/absent.so"}, "The PJRT library does not load: /absent.so"),
        ({"LIBRARY": "libm.so.6"}, "libm.so.6 gives no table from GetPjrtApi"),
    ],
)
def test_a_backend_that_cannot_start_says_why(forward, settings, cause):
    script = "try: jax.devices()\nexcept RuntimeError as error: print(error)"
    assert cause in forward(script, **settings).stdout
