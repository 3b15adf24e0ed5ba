"""One of two processes under `fit(balance=True)`. The second one's loss is slow. It writes down what it saw."""

import json
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax

import jaxgrad
from tests.train.problem import EachStep

BATCHES, STOP = 130, 120  # Up to 64 steps are agreed before any speed is known.


def main(folder):
    jaxgrad.initialize()
    rank, seen, losses = jax.process_index(), [], []

    def watch(number):
        seen.append(int(number))
        time.sleep(0.01 + 0.05 * rank)

    def loss_fn(w, batch):
        jax.debug.callback(watch, batch[0])
        return w * 0 + batch.mean()

    init, step = jaxgrad.data_parallel(
        loss_fn, jaxgrad.local_steps(optax.sgd(0.1), 15, axis_name="workers", iid=True)
    )
    batches = [np.full(2, 1000 * rank + i, "f4") for i in range(BATCHES)]
    listeners = [jaxgrad.Checkpoint(folder / "run"), EachStep(losses.append)]
    options = {"listeners": listeners, "progress": False, "balance": True}
    jaxgrad.fit(step, init(0.0), batches, steps=STOP, **options)
    at_stop = len(seen)
    jaxgrad.fit(step, init(0.0), batches, **options)
    found = {"seen": seen, "at stop": at_stop, "losses": [report.loss for report in losses]}
    (folder / f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
