"""Checks that a change to any torch model, or its export, has left its results alone."""
