"""`infer-ctl status`. Its usual forms skip typer: see `inferd.cli.main`."""

import typer

from inferd.cli import flags
from inferd.cli.glance import print_status

app = typer.Typer()


@app.command(epilog=flags.examples("infer-ctl status --address 127.0.0.1:7000"))
def status(address: flags.Address = None, as_json: flags.Json = False) -> None:
    """Show the daemon at a glance."""
    print_status(address, as_json)
