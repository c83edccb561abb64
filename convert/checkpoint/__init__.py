"""Our own files: their config, their tensors, and the modules that those make."""
