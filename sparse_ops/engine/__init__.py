"""Running a model step by step, and choosing its tokens."""
