"""Programs that span several devices of this process."""

import functools

import jax
import numpy as np
from jax import lax

from tasks.jax_programs import Prepared, compile_and_run

COLLECTIVES = {
    "all-reduce": lambda x: lax.psum(x, "all"),
    "all-gather": lambda x: lax.all_gather(x, "all", tiled=True),
    "reduce-scatter": lambda x: lax.psum_scatter(x, "all", tiled=True),
    "all-to-all": lambda x: lax.all_to_all(x, "all", 0, 0, tiled=True),
}
EXPERT_SIZES = {"hidden": 512, "width": 256, "experts": 32, "top": 4}


def collective(name: str, bytes_each: int) -> Prepared:
    mesh, split = jax.sharding.Mesh(np.array(jax.devices()), "all"), jax.P("all")
    x = np.random.default_rng(0).random(mesh.size * bytes_each // 4, np.float32)
    function = jax.shard_map(COLLECTIVES[name], mesh=mesh, in_specs=split, out_specs=split)
    return compile_and_run(function, (jax.device_put(x, jax.NamedSharding(mesh, split)),))


def training_step(data: int, model: int) -> Prepared:
    import transformer

    mesh = transformer.mesh_of(jax.devices(), data, model)
    sizes = transformer.Sizes(batch=8, length=128, width=256, heads=8, hidden=1024, words=2048, layers=2)
    return compile_and_run(transformer.training_step(mesh), transformer.inputs(mesh, sizes))


def expert_layer(way: str, tokens: int) -> Prepared:
    import expert_layers

    mesh = jax.sharding.Mesh(np.array(jax.devices()), expert_layers.AXIS)
    arguments = expert_layers.arguments(tokens, **EXPERT_SIZES)
    layer = functools.partial(expert_layers.LAYERS[way], mesh)
    run, reply = compile_and_run(layer, expert_layers.placed(way, mesh, arguments))
    moved = expert_layers.bytes_moved(arguments[0], arguments[1], EXPERT_SIZES["experts"], mesh.size)
    return run, reply | {"moved": moved[way]}
