"""What runs in a compiler: a short-lived child that optimises a model and saves the result."""
