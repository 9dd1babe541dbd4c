"""Work on a network's pooled features: tensors in, tensors out."""
