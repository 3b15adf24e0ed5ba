"""`make bench ARGS=islands`: real members around a real MinIO."""
