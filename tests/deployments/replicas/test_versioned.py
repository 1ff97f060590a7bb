"""When new replicas take over and old ones go. Mocks stand in for Serve and Ray's store."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from deployments.ray_internals.controller_calls import Target
from deployments.replicas import versioned
from deployments.transport.roster import Member, Roster


class Replica(versioned.VersionedReplica):
    def __del__(self):
        """Only Serve can await the real one."""


def member(name, version, state="serving"):
    """An ingress has a version of its own, and needs this one of the other deployments."""
    deployment = name.partition("#")[0]
    if deployment.startswith("ingress"):
        return Member(0, name, "app", deployment, name, state, {"decode": version})
    return Member(0, name, "app", deployment, version, state)


def details(target=1, starting=(), timeout=720, version="B"):
    return Target(version, target, timeout, set(starting))


@pytest.fixture
def roster(monkeypatch):
    roster = Roster()
    roster.refresh, roster.mark, roster.wanted = AsyncMock(), AsyncMock(), {"decode": details()}
    monkeypatch.setattr(versioned, "roster", roster)
    monkeypatch.setattr(versioned, "REFRESH_SECONDS", 0.001)
    monkeypatch.setattr(versioned, "targets_of", AsyncMock(side_effect=lambda _: roster.wanted))
    return roster


def assert_waits_for(work, *changes):
    """It goes on after the last change, and not before."""

    async def run():
        task = asyncio.create_task(work)
        for change in changes:
            await asyncio.sleep(0.03)
            assert not task.done()
            change()
        await asyncio.wait_for(task, 20)

    asyncio.run(run())


@pytest.mark.parametrize("ingress", ["ingress", "ingress_1"])
def test_a_new_replica_waits_for_the_ingress_of_its_version(roster, ingress):
    roster.me = member("decode#new", "B")
    roster.members = [member("decode#old", "A"), member(f"{ingress}#old", "A")]
    assert_waits_for(
        Replica()._join(),
        lambda: roster.members.append(member(f"{ingress}#1", "B", "waiting")),
        lambda: roster.members.append(member(f"{ingress}#2", "B")),
    )


def test_the_ingress_waits_for_all_replicas_that_have_room_but_not_for_a_users_own(roster):
    roster.me = member("ingress#new", "B")
    roster.members = [member("decode#old", "A"), member("decode#draining", "B", "leaving")]
    roster.wanted = {"decode": details(3, ["decode#1", "decode#2"]), "HelpDesk": details()}
    assert_waits_for(
        versioned.wait_until_loaded(["decode"], AsyncMock(return_value=True)),
        lambda: roster.members.append(member("decode#1", "B", "waiting")),
        lambda: roster.members.append(member("decode#2", "B", "waiting")),
    )


@pytest.fixture
def leaving(roster):
    roster.me = member("decode#old", "A", "leaving")
    roster.members = [member("ingress#old", "A", "leaving"), roster.me, member("decode#new", "B")]
    return Replica()._wait_while_needed()


def test_an_old_replica_outlasts_its_own_ingress_but_not_that_of_a_rollback(roster, leaving):
    assert_waits_for(
        leaving,
        lambda: roster.members.append(member("ingress#again", "A", "waiting")),
        lambda: roster.members.pop(0),
    )


def test_a_dropped_replica_goes_when_a_rollback_has_replaced_it(roster, leaving):
    roster.wanted, roster.members[2:] = {}, []
    assert_waits_for(
        leaving,
        lambda: roster.wanted.update(decode=details()),
        lambda: roster.members.append(member("decode#again", "A")),
    )


def test_only_its_own_versions_scaling_to_zero_lets_a_replica_go_at_once(roster, leaving):
    roster.wanted = {"decode": details(target=0)}
    assert_waits_for(leaving, lambda: roster.wanted.update(decode=details(0, version="A")))


def test_the_new_configs_timeout_makes_an_old_replica_give_up_its_room(roster, leaving):
    assert_waits_for(leaving, lambda: roster.wanted.update(decode=details(timeout=0.01)))
