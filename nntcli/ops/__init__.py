"""Tensors and ops: the language in which layers describe work and kernels receive it."""
