"""The networks and their training.

A `Trainer` passes weights and a `TrainingTask` to an engine. The eager engine runs `TrainingStep`
in torch, the compiled engine runs a library built from that step, and the CUDA engine runs it for
many sites at once. Only this package imports torch, and only when it needs the network itself,
because that import takes longer than a whole run with an installed library.
"""
