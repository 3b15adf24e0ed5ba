"""A whole train step of a sharded model under plain `jit`, against dense FSDP with AdamW."""
