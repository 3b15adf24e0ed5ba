"""An island of several processes is one member. The first talks to the bucket, and tells the others what to run."""

import builtins
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

_DECISION_BYTES = 8192
_ERROR_LENGTH = 600


class Processes:
    """The processes that hold one replica. All make the same calls, and with one each call does next to nothing."""

    def __init__(self, array: jax.Array) -> None:
        self.is_alone = array.is_fully_addressable
        self.is_first = self.is_alone or jax.process_index() == 0

    def decide(self, choose: Callable[[], Any], flag: bool = False) -> tuple[Any, bool]:
        """What the first process's `choose` returns, which must be fit for JSON, and whether any has set `flag`."""
        if self.is_alone:
            return choose(), flag
        failure = None
        said: dict[str, Any] = {"flag": flag}
        try:
            said["result"] = choose() if self.is_first else None
        except Exception as error:
            kind = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
            failure, said["error"] = error, [kind.__name__, str(error)[:_ERROR_LENGTH]]
        row = np.frombuffer(json.dumps(said).encode().ljust(_DECISION_BYTES), np.uint8)
        everyone = [json.loads(each.tobytes()) for each in multihost_utils.process_allgather(row)]
        if found := everyone[0].get("error"):
            raise failure or getattr(builtins, found[0])(found[1])
        return everyone[0]["result"], any(each["flag"] for each in everyone)

    def share(self, tree: Any) -> Any:
        """The first process's NumPy arrays. The others pass any of the same shapes."""
        return tree if self.is_alone else jax.tree.map(multihost_utils.broadcast_one_to_all, tree)

    def gather(self, model: dict[str, jax.Array]) -> dict[str, Any]:
        """Arrays that the first process can read whole."""
        if self.is_alone:
            return model
        whole = ((name, multihost_utils.process_allgather(x, tiled=True)) for name, x in model.items())
        return {name: x for name, x in whole if self.is_first}
