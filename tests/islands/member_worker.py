"""A member that trains until it is stopped or, under `jaxgrad launch`, a process of one that takes 150 steps."""

import os
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgrad as jg
from tests.islands.members import COMPRESSOR, Trainer, first_params

run, name = sys.argv[1:]
if "WORLD_SIZE" not in os.environ:
    member = Trainer(run, name=name)
    with member.island:
        print(member.train(5).island.step, flush=True)
        while True:
            member.train()

jg.initialize()
sharding = NamedSharding(
    jax.make_mesh((jax.device_count(),), ("fsdp",), (jax.sharding.AxisType.Auto,)), P("fsdp")
)
params = jax.device_put(jax.device_get(first_params(5)), sharding)
try:
    Trainer(run, params, compressor=jg.best_of(2))
except ValueError as error:
    print("refused:", error)
member = Trainer(run, params, name=name, compressor=COMPRESSOR).train(150)
rows = np.asarray(member.finish()["w"].addressable_data(0))
np.savez(f"{run}/process-{jax.process_index()}", rows=rows, facts=[member.island.seed, member.island.step])
