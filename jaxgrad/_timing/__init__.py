"""When workers exchange: windows, and steps that are skipped."""
