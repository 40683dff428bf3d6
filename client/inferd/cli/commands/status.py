"""`infer-ctl status`. Its usual forms skip typer: see `inferd.cli.main`."""

import typer

from inferd.cli import flags
from inferd.cli.summary import print_status

app = typer.Typer()


@app.command(
    epilog=flags.examples("infer-ctl status", "infer-ctl status --address gpu1:7070,gpu2:7070")
)
def status(address: flags.Addresses = None, as_json: flags.Json = False) -> None:
    """Show whether the daemon is ready, and what it holds."""
    print_status(address, as_json)
