"""Rules for the reductions that blocked summation alone leaves inaccurate. See docs/numerics.md."""

from jax_tenon.compiler.graph.rewrite import chain
from jax_tenon.compiler.transforms.accuracy import products, scatters, widening

ACCURACY = chain(widening.RULES, products.RULES, scatters.RULES)
# For chips on which float64 is about as quick as float32.
IN_FLOAT64 = chain(products.IN_FLOAT64, scatters.IN_FLOAT64)
# For the others, such as GPUs: a scatter with many collisions adds into private copies.
PRIVATISED = scatters.PRIVATISED
