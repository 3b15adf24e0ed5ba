"""What a GPU or a TPU would run, from their compilers and with no device."""
