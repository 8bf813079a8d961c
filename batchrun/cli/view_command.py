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

    from ..alerts.failed_starts import not_started
    from ..checkpoint.folder import find_state
    from ..job.load import is_job_file
    from ..review.locate import batches_of, locate
    from ..web.live.access import Access
    from ..web.live.server import listen, serve
    from ..web.live.visit import Site, link_to

    if env_file:
        options.load_env_file(env_file)
    site, place = Site(find_state(state)), "/"
    jobs = site.jobs()
    if batch and (failed := not_started(batch, state)) and not batches_of(failed[0]):
        site, place = Site(failed[0].path.parent), link_to("jobs", failed[0].name)
    elif batch:
        folder, stored = locate(batch, state)
        is_job = batch == folder.name or is_job_file(batch)
        site, place = (
            Site(folder.path.parent),
            link_to("jobs", folder.name, "latest" if is_job else stored.name),
        )
    elif len(jobs) == 1 and batches_of(jobs[0]):
        place = link_to("jobs", jobs[0].name, "latest")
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
