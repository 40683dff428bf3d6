"""Finding the form and the options in which a model runs fastest, within a tolerance."""
