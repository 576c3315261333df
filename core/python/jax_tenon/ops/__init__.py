"""Operations that JAX programs may call."""
