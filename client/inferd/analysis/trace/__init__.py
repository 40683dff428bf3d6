"""Reading a trace, and working out where its time went."""
