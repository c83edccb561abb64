"""Expected hashes. They belong to version 1 of the arithmetic: if one changes, every stored hash has broken."""

PINNED = {}
DEMO_OUTPUT = ""
