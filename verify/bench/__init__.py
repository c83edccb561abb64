"""Speed, always beside peers that are timed in the same run."""
