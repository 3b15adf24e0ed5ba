"""What a CPU needs in order to compute while an exchange waits for the link."""

import os

import jax

# The default order interleaves the encoding with the gradient, and their shared buffers then hold the exchange back.
_FLAG, _ORDER = "--xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
_FIRST_UNTESTED_JAX = (0, 13)  # XLA aborts on a flag that it does not know.


def prepare() -> None:
    """Sets the variables that the user has not. XLA reads them when JAX first uses a device."""
    flags = os.environ.get("XLA_FLAGS", "")
    is_a_file = bool(flags.strip()) and not flags.lstrip().startswith("-")
    if _FLAG not in flags and not is_a_file and jax.__version_info__ < _FIRST_UNTESTED_JAX:
        os.environ["XLA_FLAGS"] = f"{flags} {_FLAG}={_ORDER}".strip()
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == 1:
        os.environ.setdefault("PJRT_NPROC", "2")  # The threads. One of them will be waiting.
