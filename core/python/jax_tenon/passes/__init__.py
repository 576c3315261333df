"""The passes from a graph to kernels and steps. `pipeline` lists them in order."""
