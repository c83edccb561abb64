"""Writing receipts, and running them again."""
