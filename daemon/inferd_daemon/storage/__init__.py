"""What the daemon keeps on disk: its state folder, models' files and the cache."""
