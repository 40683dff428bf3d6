"""Mixed work from several processes, with every answer checked, while processes are killed."""
