"""infer-ctl. Each module in `commands` holds one command or group; the others serve them all."""
