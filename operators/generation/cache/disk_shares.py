"""How much of the disk tier each tenant has, and which of them gives up a block next."""

import sqlite3
import time

from scheduler.engine.eviction import first_to_lose
from scheduler.shares import Tenant

# Longer than in memory, since the disk is there to keep a prefix over a night or a weekend.
AWAY_SECONDS = 7 * 24 * 3600

SCHEMA = """
CREATE TABLE shares (
    share TEXT PRIMARY KEY, weight REAL, is_flex INTEGER, seen REAL, bytes INTEGER
);
CREATE TRIGGER gained AFTER INSERT ON blocks BEGIN
    UPDATE shares SET bytes = bytes + NEW.bytes WHERE share = NEW.share;
END;
CREATE TRIGGER lost AFTER DELETE ON blocks BEGIN
    UPDATE shares SET bytes = bytes - OLD.bytes WHERE share = OLD.share;
END;
CREATE TRIGGER taken_over AFTER UPDATE OF share ON blocks WHEN NEW.share != OLD.share BEGIN
    UPDATE shares SET bytes = bytes - OLD.bytes WHERE share = OLD.share;
    UPDATE shares SET bytes = bytes + NEW.bytes WHERE share = NEW.share;
END;
"""


def share_of(tenant: Tenant) -> str:
    """The name leaves out the weight, so that a key keeps its blocks when that is changed."""
    return f"{tenant.owner} flex" if tenant.is_flex else tenant.owner


def note_use(index: sqlite3.Connection, tenant: Tenant, now: float) -> None:
    """Call it in each transaction that gives the tenant a block, before it does so."""
    index.execute("DELETE FROM shares WHERE bytes = 0")
    index.execute(
        "INSERT INTO shares VALUES (?, ?, ?, ?, 0) "
        "ON CONFLICT (share) DO UPDATE SET weight = excluded.weight, seen = excluded.seen",
        (share_of(tenant), tenant.weight, tenant.is_flex, now),
    )


def used_bytes(index: sqlite3.Connection) -> int:
    return int(index.execute("SELECT total(bytes) FROM shares").fetchone()[0])


def share_to_shrink(
    index: sqlite3.Connection, used_before: float, writer: Tenant | None
) -> str | None:
    """It is one that has a block from before that time, or else the writer's.

    The writer counts even without a block, so that flex work takes none from another tenant.
    """
    older = "SELECT 1 FROM blocks WHERE blocks.share = shares.share AND used < ?"
    query = f"SELECT * FROM shares WHERE EXISTS ({older}) OR share = ?"
    rows = index.execute(query, (used_before, writer and share_of(writer)))
    sizes, last_seen = dict[Tenant, int](), dict[Tenant, float]()
    for share, weight, is_flex, seen, size in rows:
        tenant = Tenant(share, weight, bool(is_flex))
        sizes[tenant], last_seen[tenant] = size, seen
    return first_to_lose(sizes, last_seen, time.time() - AWAY_SECONDS).owner if sizes else None
