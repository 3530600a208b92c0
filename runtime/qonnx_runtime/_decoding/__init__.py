"""Step through a file with a key-value cache, which stays in place."""
