"""`make check-device`: the tests and the timings on a real accelerator."""
