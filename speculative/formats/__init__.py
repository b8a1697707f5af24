"""From a checkpoint's files to named tensors. Nothing here knows what the tensors mean."""
