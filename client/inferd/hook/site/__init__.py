"""The folder that `infer-ctl exec` puts on PYTHONPATH. A program can import whatever is here."""
