"""Operators for any model, at about float32's precision, with exact backward passes."""
