"""`tokenloom cache`."""

import json
import time
from dataclasses import asdict
from pathlib import Path

import click

from operators.interface.errors import InvalidRequestError, unknown_name
from operators.interface.sizes import in_bytes
from operators.models.cache import cache_root
from operators.models.cache_entries import CacheEntry, list_entries, remove
from tokenloom._cli.tables import table

_DAY = 24 * 3600


@click.command()
@click.option("--prune", is_flag=True, help="Remove outdated, damaged and unfinished entries.")
@click.option(
    "--unused-days",
    type=click.FloatRange(min=0),
    help="With --prune: also those that no start has used for so long. 0 is all.",
)
@click.option("--remove", "names", multiple=True, help="An entry's id or model. May be repeated.")
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def cache(
    prune: bool, unused_days: float | None, names: tuple[str, ...], dry_run: bool, as_json: bool
) -> None:
    """List the built models in TOKENLOOM_CACHE, or remove some."""
    if unused_days is not None and not prune:
        raise click.UsageError("--unused-days needs --prune.")
    entries, verb = list_entries(), "Found"
    if prune or names:
        named = {entry for name in names for entry in _named(name, entries)}
        entries = [e for e in entries if e in named or (prune and _is_waste(e, unused_days))]
        verb = "Would remove" if dry_run else "Removed"
        entries = [entry for entry in entries if _remove(entry, dry_run)]
    if as_json:
        click.echo(json.dumps([asdict(entry) for entry in entries]))
        return
    if entries:
        click.echo(_table(entries))
    count = "1 entry" if len(entries) == 1 else f"{len(entries)} entries"
    click.echo(f"{verb} {count} ({in_bytes(sum(e.size for e in entries))}) in {cache_root()}")


def _named(name: str, entries: list[CacheEntry]) -> list[CacheEntry]:
    spellings = {name, f"hf:{name}", str(Path(name).expanduser().resolve())}
    found = [e for e in entries if spellings & {e.id, e.model, e.model.rpartition("@")[0]}]
    if not found:
        known = {e.model for e in entries}
        problem = unknown_name("entry", name, known) if known else "the cache is empty"
        raise InvalidRequestError(f"--remove: {problem}")
    return found


def _is_waste(entry: CacheEntry, unused_days: float | None) -> bool:
    is_old = unused_days is not None and time.time() - entry.last_used >= unused_days * _DAY
    return is_old or entry.state != "ready"


def _remove(entry: CacheEntry, dry_run: bool) -> bool:
    try:
        removed = not entry.in_use if dry_run else remove(entry)
    except OSError as error:
        raise click.ClickException(f"cannot remove {entry.id}: {error}") from None
    if not removed:
        click.echo(f"Keeping {entry.id}, which is in use", err=True)
    return removed


def _table(entries: list[CacheEntry]) -> str:
    rows = [("ID", "KIND", "SIZE", "LAST USED", "STATE", "MODEL")]
    for entry in entries:
        last = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        used = "in use" if entry.in_use else last
        rows.append((entry.id, entry.kind, in_bytes(entry.size), used, entry.state, entry.model))
    return table(rows)
