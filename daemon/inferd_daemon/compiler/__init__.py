"""What runs in a compiler: a short-lived child that optimises a model once, and saves the result."""
