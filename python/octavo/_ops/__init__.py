"""Functions on tensors, without autograd: casts and products."""
