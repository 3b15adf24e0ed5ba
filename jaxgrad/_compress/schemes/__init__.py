"""The built-in schemes, one file each. They use only what any `Codec` can."""
