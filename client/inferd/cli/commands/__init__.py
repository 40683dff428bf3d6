"""One module for each first word of infer-ctl. Each has an `app`, and is listed in `main`."""
