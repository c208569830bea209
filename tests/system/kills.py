"""Kills a real agent again and again during updates, while apps keep calling."""

import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from agent.state.ledger_file import read_ledger
from sdk.base.states import EntryState
from tests.processes import eventually


def kill_during_updates(agent, name, kills, update, apps, after_kill):
    """Repeat `update` and each of `apps`, until `kills` have struck an update that was unfinished.

    `update` returns the version that it deployed, and an app the version that answered. The result
    counts the kills that struck before an update's switch, after it, and between updates.
    """
    began = time.monotonic()
    latest = [update()]
    one_update = time.monotonic() - began
    answered, killing_over, all_over = {}, threading.Event(), threading.Event()

    def keep_updating():
        while not killing_over.is_set():
            latest.append(update())

    def keep_calling(app):
        while not all_over.wait(0.002):
            answered[app] = app()

    def has_failed():
        return any(each.done() for each in (host, *callers))

    dice, struck = random.Random(0), Counter()
    with ThreadPoolExecutor(1 + len(apps)) as pool:
        host, callers = pool.submit(keep_updating), [pool.submit(keep_calling, it) for it in apps]
        try:
            while struck["before"] + struck["after"] < kills and not has_failed():
                # A random time alone would hardly ever fall between two writes of one switch.
                _wait_for_writes(agent.store.root, dice.randint(1, 12), has_failed)
                time.sleep(dice.choice((0, dice.uniform(0, one_update))))
                agent.kill()
                struck[_stage(agent.store, name)] += 1
                after_kill()
                agent.start()
            killing_over.set()
            host.result()
            eventually(
                lambda: (
                    any(each.done() for each in callers)
                    or [answered.get(app) for app in apps] == latest[-1:] * len(apps)
                )
            )
        finally:
            killing_over.set()
            all_over.set()
    for caller in callers:
        caller.result()
    assert list(agent.store.partial.iterdir()) == []
    print(f"Kills across {len(latest) - 1} updates, by their place at the switch: {dict(struck)}")
    return struck


def _stage(store, name):
    assignment = read_ledger(store).assignments[name]
    if assignment.state != EntryState.PENDING:
        return "between"
    return "after" if store.pointer(name).active.version == assignment.entry.version else "before"


def _wait_for_writes(root, count, has_failed):
    """Wait until files have appeared, gone or been replaced in the store, `count` times."""
    seen, deadline = _listing(root), time.monotonic() + 120
    while count and not has_failed():
        assert time.monotonic() < deadline, "the agent has stopped writing to its store"
        time.sleep(0.001)
        before, seen = seen, _listing(root)
        count -= seen != before


def _listing(root):
    folders = ("models", "versions", "blobs", "files", "partial", "agent")
    return [[(each.name, each.inode()) for each in os.scandir(root / it)] for it in folders]
