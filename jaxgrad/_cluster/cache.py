"""JAX's compilation cache, for jobs that will be started again."""

import contextlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


def turn_on(exchange: Callable[[str, Any], list[Any]]) -> None:
    """Keeps compiled programs in the user's cache folder, if the job may restart and all its processes see that folder.

    Only process 0 writes to it. GPUs tune their kernels together, so if it alone found a program there, the others
    would wait for it for ever.

    Args:
        exchange: Takes a topic and this process's value, and returns every process's.
    """
    may_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0" or "SLURM_JOB_ID" in os.environ
    is_wanted = may_restart and jax.config.values["jax_compilation_cache_dir"] is None
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxgrad", "compiled")
    mark, token = folder / (uuid.uuid4().hex + ".probe"), None
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):  # A home that cannot be written only makes restarts slower.
            if is_wanted:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                mark.touch()
                cleanup.callback(mark.unlink)
                token = mark.name
        tokens = exchange("cache", token)
        if all(tokens) and all(exchange("cache seen", (folder / tokens[0]).exists())):
            jax.config.update("jax_compilation_cache_dir", str(folder))
