"""Fuses a model's head with the cross-entropy that reads it, wherever that is called.

The head returns logits that have a shape, a dtype and the plain code's autograd graph, but no
values yet. They record casts, views, a scale and a soft cap. Cross-entropy on them runs as
`linear_cross_entropy`, and anything else that touches them has them computed the plain way.

    layer.py      what a converted head does when it is called
    logits.py     the tensor: what it records, and what computes it
    formula.py    what the recorded calls amount to, and the fused call for a loss on that
    operands.py   the head's input and weight, as they were at its call
    pending.py    the events before which a weight must be saved
    gradients.py  the nodes of autograd
    compiled.py   the same fusion as a pass over Dynamo's graph
"""
