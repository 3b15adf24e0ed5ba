"""Jobs of their own that train one model through a bucket."""
