"""Workers on a mesh, under plain `jit`."""
