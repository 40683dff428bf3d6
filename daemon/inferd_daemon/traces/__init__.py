"""Captures and stored traces.

An engine appends raw records to a spool. When the capture ends, a writer process turns the spool
into a trace file. The daemon keeps the list, and recovers the spools that a crash left behind.
"""
