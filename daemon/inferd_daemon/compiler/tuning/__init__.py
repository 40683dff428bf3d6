"""Finding the options under which a model runs fastest."""
