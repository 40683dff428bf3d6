"""infer-ctl. `commands` has a file or folder for each command, and the other modules are shared."""
