"""The command that serves the live page."""

import sys
import threading

import click

from . import options
from .process import reserve_stdout, say


@click.command()
@options.batch
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="Default: 8760, or a free one if that is taken.",
)
@click.option("--no-open", is_flag=True, help="Only print the address, and start no browser.")
@click.option("--env-file", metavar="FILE", type=options.PATH, help="API keys for the runs that it starts.")
@options.state
def view(batch: str | None, port: int | None, no_open: bool, env_file: str | None, state: str | None) -> None:
    """Watch and review batches in a browser.

    The page is served on this machine only, until Ctrl-C. Its address, with the token, goes to stdout.

    \b
    batchrun view triage
    """
    import webbrowser

    from ..checkpoint.folder import find_state, jobs_in
    from ..review.locate import batches_of, locate
    from ..web.live.access import Access
    from ..web.live.server import listen, serve
    from ..web.live.visit import Site, link_to

    if env_file:
        options.load_env_file(env_file)
    jobs = [] if batch else jobs_in(find_state(state))
    if batch or (len(jobs) == 1 and batches_of(jobs[0])):
        folder, stored = locate(batch, state)
        site, place = Site(folder.path.parent), link_to("jobs", folder.name, stored.name)
    else:
        site, place = Site(find_state(state)), "/"
    with listen(port) as listener, reserve_stdout() as stdout:
        port = listener.getsockname()[1]
        access, address = Access(port), f"http://127.0.0.1:{port}{place}?token="
        say([address + access.token], stdout)
        say(["Whoever has this address can read the rows and start runs. Ctrl-C ends the page."], sys.stderr)
        if not no_open:
            threading.Thread(target=webbrowser.open, args=[address + access.ticket], daemon=True).start()
        serve(site, access, listener)
    for command in site.commands.shown:
        if command.is_running:
            say([f"{command.job}: “{command.title}” goes on, as pid {command.process.pid}."], sys.stderr)
