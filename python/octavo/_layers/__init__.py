"""The blocks of a model, as functions with autograd."""
