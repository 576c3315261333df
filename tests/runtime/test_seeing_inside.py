import gzip
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np

from jax_tenon.executable.format import decode
from jax_tenon.executable.program import CustomCall, walk
from jax_tenon.runtime import inspection

X = np.ones((256, 256), np.float32)


def layers(x):
    with jax.named_scope("first_layer"):
        x = jnp.tanh(x @ x)
    return jax.lax.fori_loop(0, 3, lambda _, x: jax.pure_callback(np.negative, x, x), x @ x)


def test_the_profiler_shows_kernels_by_the_users_names(tmp_path):
    compiled = jax.jit(layers).lower(X).compile()
    with jax.profiler.trace(tmp_path), jax.profiler.TraceAnnotation("outer"):
        compiled(X).block_until_ready()
    (path,) = tmp_path.rglob("*.trace.json.gz")
    events = [
        event for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if "dur" in event
    ]
    outer = next(event for event in events if event["name"] == "outer")
    kernel = next(event for event in events if "/first_layer/" in event["name"])
    assert outer["ts"] < kernel["ts"] < kernel["ts"] + kernel["dur"] < outer["ts"] + outer["dur"]
    assert int(kernel["args"]["bytes_accessed"]) >= 2 * X.nbytes


def test_recorded_steps_and_the_plan_agree_with_the_program():
    compiled = jax.jit(layers).lower(X).compile()
    with inspection.record_runs() as runs:
        compiled(X)
    compiled(X)
    (run,) = (run for run in runs if b"jit_layers" in run.encoded_program)
    steps = list(walk(decode(run.encoded_program).steps))
    times = zip(steps, run.steps, strict=True)
    assert sum(time.count for step, time in times if isinstance(step, CustomCall)) == 3
    assert 0 < run.steps[0].nanoseconds < run.nanoseconds

    plan = inspection.memory_plan(run.encoded_program)
    assert plan.arena_bytes == compiled.memory_analysis().temp_size_in_bytes
    live = [[t for t in plan.temporaries if t.first_step <= n <= t.last_step] for n in range(len(steps))]
    assert max(sum(-(-t.size // 64) * 64 for t in together) for together in live) == plan.peak_live_bytes
    for together in live:
        for low, high in itertools.pairwise(sorted(together, key=lambda t: t.offset)):
            assert low.offset + low.size <= high.offset


def test_memory_stats_match_the_analysis(run_python):
    run_python("""
        x = np.ones((256, 256), np.float32)
        compiled = jax.jit(lambda x: x @ x @ x).lower(x).compile()
        x = jax.device_put(x)
        memory, stats = compiled.memory_analysis(), jax.devices()[0].memory_stats
        before = stats()["bytes_in_use"]
        y = compiled(x)
        assert stats()["bytes_in_use"] - before == memory.temp_size_in_bytes + memory.output_size_in_bytes
        assert stats()["largest_alloc_size"] == memory.temp_size_in_bytes
        y.delete()
        assert stats()["peak_bytes_in_use"] - stats()["bytes_in_use"] == x.nbytes
    """)


def test_costs_count_every_trip_of_a_loop():
    for x in (X, X[:4, :4]):
        f = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, y: y @ x, x))
        cost = f.lower(x).compile().cost_analysis()
        assert 1 <= cost["flops"] / (100 * 2 * len(x) ** 3) < 1.5
        assert cost["bytes accessed"] >= 2 * x.nbytes


def test_string_arrays():
    words = np.array(["mortise", "tenon"], np.dtypes.StringDType())
    np.testing.assert_array_equal(jax.device_get(jax.device_put(words, jax.devices()[0])), words)
