"""Finds blocks by what a module computes, while it computes.

Inside a *scope*, such as a decoder layer, a norm or a linear layer returns a deferred tensor. It
knows its shape and dtype, and records the few operations that a pattern allows. When anything else
touches it, what it has recorded is matched by its values, and runs as one fused block or else the
plain way. So a model's own code runs, with all its branches, and nothing depends on a name.

All that can be worked out from shapes is kept in a tree of traces, which every layer and every step
walks again. So a recorded operation costs the host one lookup.

    scope.py        what fused modules call, in eager mode and under torch.compile
    tape.py         the TorchFunctionMode of a scope: what is recorded, and what forces a value
    steps.py        what an event means, the first time; _core.Recorder finds it again later
    deferred.py     the tensors that stand in for values
    traces.py       the tree of what tapes have recorded and computed, of the nodes in nodes.py
    recording.py    the shape, dtype and expression that an operation gives
    expressions.py  recorded arithmetic, evaluated once on small probes
    patterns.py     which probes are a gate, a residual sum or a rotary embedding
    planning.py     from nodes to calls of fused blocks, with rotations.py
    execution.py    those calls, on the tensors of one tape
    norm_inputs.py  the inputs that blocks save for norms, and writes to them
    skipped.py      the values that blocks have run past, whose gradients would be partial
    norms.py        which modules are norms, as activations.py tells activations
    lora.py         the adapters of peft's layers, which blocks take with their weights
    compiled.py     the same blocks under torch.compile, which needs nothing deferred
"""
