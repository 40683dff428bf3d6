"""Reading a model repository that is laid out for Triton."""
