"""From stages to kernels, for each kind of chip."""
