"""Which client JAX gets, under each name and setting."""

import pytest

PRINT_CLIENTS = """
    def name(platform):
        try:
            return "tenon" if "tenon" in jax.devices(platform)[0].client.platform_version else "stock"
        except RuntimeError:
            return "none"

    print(name(None), name("cpu"), name("tenon_cpu"))
"""


@pytest.mark.parametrize(
    ("platforms", "default_cpu_tenon"),
    [
        ("", "tenon tenon tenon"),
        ("tenon_cpu", "tenon tenon tenon"),
        ("cpu", "stock stock none"),
        ("tenon_cpu,cpu", "tenon stock tenon"),
    ],
)
def test_platform_names(run_python, platforms, default_cpu_tenon):
    script = (
        PRINT_CLIENTS
        + "    import sys; assert not {'llvmlite', 'jax_tenon.compiler.compilation'} & set(sys.modules)"
    )
    done = run_python(script, JAX_PLATFORMS=platforms)
    assert done.stdout.strip() == default_cpu_tenon
    assert done.stderr == ""


@pytest.mark.parametrize(
    ("variable", "option", "default_cpu_tenon"),
    [
        ("", "cpu", "tenon tenon none"),
        ("cpu", "cpu", "stock stock none"),
        ("", "tenon_cpu,cpu", "tenon stock tenon"),
    ],
)
def test_a_program_that_asks_for_the_cpu_gets_tenon(run_python, variable, option, default_cpu_tenon):
    script = f"\n    jax.config.update('jax_platforms', {option!r}){PRINT_CLIENTS}"
    assert run_python(script, JAX_PLATFORMS=variable).stdout.strip() == default_cpu_tenon


def test_an_accelerator_stays_the_default(run_python):
    run_python("""
        from jax._src import xla_bridge
        xla_bridge.register_backend_factory("accelerator", xla_bridge.make_cpu_client, priority=200)
        assert jax.devices() == jax.devices("accelerator")
        assert jax.devices("cpu") == jax.devices("tenon_cpu")
    """)


def test_broken_backends_harm_no_other(run_python, tmp_path):
    (tmp_path / "driverless.py").write_text(
        "import jax_tenon\n"
        "class Driverless(jax_tenon.Backend):\n"
        "    name = 'driverless'\n"
        "    def code_generator(self, target): raise NotImplementedError\n"
    )
    metadata = tmp_path / "broken-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[jax_tenon.backends]\nabsent = no_such_module:Backend\ndriverless = driverless:Driverless\n"
    )
    done = run_python("""
        assert jax.devices() == jax.devices("tenon_cpu")
        for platform in ("tenon_absent", "tenon_driverless"):
            try:
                jax.devices(platform)
            except RuntimeError as error:
                print(error)
    """)
    assert "no_such_module" in done.stdout
    assert "libtenon_driverless_driver.so" in done.stdout


def test_stock_takes_over_if_the_cpu_driver_fails(run_python):
    script = "    import jax_tenon_cpu; jax_tenon_cpu.CpuBackend.driver_library = lambda self: __file__"
    done = run_python(script + PRINT_CLIENTS)
    assert done.stdout.strip() == "stock stock none"
    assert "tenon_cpu cannot start" in done.stderr


def test_several_devices(run_python):
    run_python(
        """
        import jax.extend
        assert len(jax.devices()) == 2
        jax.extend.backend.clear_backends()
        jax.config.update("jax_num_cpu_devices", 3)
        assert len(jax.devices()) == 3 and jax.devices() == jax.devices("cpu")

        x = jnp.arange(6.0)
        for device in reversed(jax.devices()):
            x = jax.jit(lambda x: x + 1)(jax.device_put(x, device))
            assert x.devices() == {device}
        np.testing.assert_array_equal(x, np.arange(6) + 3)

        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))
        sharded = jax.device_put(np.arange(6.0), sharding)
        np.testing.assert_array_equal(sharded, np.arange(6))
        assert jax.jit(jnp.sum)(sharded) == 15
        """,
        XLA_FLAGS="--xla_force_host_platform_device_count=2",
    )


def test_ragged_dot_stays_whole_only_for_tenon(run_python):
    run_python(
        """
        f = jax.jit(jax.lax.ragged_dot)
        arguments = np.ones((6, 4), "f"), np.ones((2, 4, 3), "f"), np.array([2, 4], "i")
        def is_whole(platform):
            placed = jax.device_put(arguments, jax.devices(platform)[0])
            return "tenon.ragged_dot" in f.lower(*placed).as_text()
        assert is_whole("tenon_cpu") and not is_whole("cpu")
        assert "tenon.ragged_dot" not in jax.export.export(f)(*arguments).mlir_module()
        """,
        JAX_PLATFORMS="tenon_cpu,cpu",
    )
