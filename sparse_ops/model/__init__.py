"""The decoder and its modules, written once for every back end."""
