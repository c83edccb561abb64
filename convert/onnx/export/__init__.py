"""An exact model as a graph of standard operators."""
