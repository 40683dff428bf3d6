"""The checks of `infer-ctl doctor`."""
