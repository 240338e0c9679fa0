"""Every change that hftrain makes to a library. Each has a test that fails once it is no longer needed."""


def skip_deepspeed_shared_memory_op() -> None:
    """On a CPU, DeepSpeed spends a minute compiling a reduce kernel, and hangs on the lock that a killed build left."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
