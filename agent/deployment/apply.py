"""Carries out one entry: verify, fetch what is lacking, race each member, and switch them all."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator, Mapping

from msgspec.structs import replace

from agent.deployment.member import MemberInstaller, Worksite, is_doubtful
from agent.errors import PostponedError, RejectedError
from agent.job import Job
from agent.state.store_writer import StoreWriter
from agent.transfer.fetcher import Fetcher
from sdk.base.formats import is_shadow, model_of, shadow_of
from sdk.base.text import one_line
from sdk.bundle.compatibility import breaking_release_changes
from sdk.bundle.manifest import short
from sdk.bundle.release import ONLY, Release, find_member, full_name
from sdk.errors import BundleError
from sdk.hardware.capability import Capability
from sdk.limits import MAX_MODELS_PER_DEVICE
from sdk.protocol.messages import Entry
from sdk.store.policy import RacePolicy
from sdk.store.race_results import Race
from sdk.store.reader import InstalledVersion


class EntryApplier:
    """Leaves the store as it was unless every member of the entry's version has passed its race."""

    def __init__(
        self,
        job: Job,
        store: StoreWriter,
        fetcher: Fetcher,
        entry: Entry,
        capabilities: tuple[Capability, ...],
        call_limit: float,
        raced: dict[str, InstalledVersion],
    ) -> None:
        """`raced` outlasts an attempt, so that no member races again while another must wait."""
        self._raced = raced
        self._job = job
        self._store = store
        self._fetcher = fetcher
        self._entry = entry
        self._model, self._is_shadow = model_of(entry.model), is_shadow(entry.model)
        pointer, shadow = map(store.sound_pointer, (self._model, shadow_of(self._model)))
        self._serving, self._shadow = (it.active if it else None for it in (pointer, shadow))
        # Each has races that another version may keep, which is all that a promotion needs.
        self._installed = [it for each in (pointer, shadow) if each for it in each.installed]
        self._held = next((it for it in self._installed if it.version == entry.version), None)
        self._release = fetcher.release()
        self._active = self._active_release()
        site = Worksite(job, store, fetcher, RacePolicy.of(entry), capabilities, call_limit)
        self._members = {
            name: MemberInstaller(site, member) for name, member in self._release.members.items()
        }

    def install(self) -> None:
        if self._active and not (self._entry.allow_interface_change or self._is_shadow):
            self._refuse_breaking_changes(self._active)
        self._refuse_too_many_models()
        self._place_side_files()
        ready = {name: kept for name in self._members if (kept := self._earlier_result(name))}
        unraced = [name for name in ready if name not in self._raced]
        adapting = [name for name in self._members if name not in ready and self._must_adapt(name)]
        ready.update(
            {name: self._race(name) for name in self._members if name not in (*ready, *adapting)}
        )
        if adapting:  # After the runtimes change, apps cannot wait for a host.
            self._switch({**ready, **{name: self._race_files_at_hand(name) for name in adapting}})
            ready.update({name: self._race(name) for name in adapting})
        self._switch({**ready, **self._as_they_serve(unraced)})

    def _active_release(self) -> Release | None:
        try:
            return self._store.release(self._serving.version) if self._serving else None
        except BundleError:
            return None  # No app can load it, so none depends on it.

    def _refuse_breaking_changes(self, active: Release) -> None:
        # Like an automatic rollback, this one may take away whatever the last update added. Apps
        # may have come to need what was added before that.
        is_step_back = self._entry.undoes and self._held
        if is_step_back and not breaking_release_changes(self._release, active):
            return
        if changes := breaking_release_changes(active, self._release):
            shown = one_line("; ".join(changes))[:450]
            raise RejectedError(
                f"It would break apps: {shown}. If they are ready, add --allow-interface-change."
            )

    def _refuse_too_many_models(self) -> None:
        """Count each member as a model, which bounds the reports and the serving workers."""
        names = (name for name in self._store.names() if name != self._model)
        pointers = filter(None, map(self._store.sound_pointer, names))
        total = len(self._members) + sum(len(each.active.each_member()) for each in pointers)
        if total > MAX_MODELS_PER_DEVICE and self._held is None:
            raise RejectedError(
                f"A device holds up to {MAX_MODELS_PER_DEVICE} models, counting each one of a "
                f"release, and this would make {total}. Remove some."
            )

    def _place_side_files(self) -> None:
        store, files = self._store, self._release.files.items()
        lacking = [
            (name, blob) for name, blob in files if not blob.is_at(store.file_path(name, blob))
        ]
        if lacking:
            self._fetcher.files(lacking)
            store.require_space(sum(blob.size for _, blob in lacking))
        for name, blob in files:  # A power cut may have left one whole, but still writable.
            store.put_side_file(name, blob)

    def _earlier_result(self, name: str) -> InstalledVersion | None:
        """Return a member's last race if it is still valid, whichever version it was run for.

        That spares a member that has not changed, and makes a rollback instant.
        """
        member = self._members[name]
        with self._working_on(name):
            if name in self._raced and member.can_keep(self._raced[name]):
                return member.keep(self._raced[name], serves=True)
            for installed in self._installed:
                earlier = next(filter(member.can_keep, installed.each_member().values()), None)
                if earlier is None:
                    continue
                is_current = installed is (self._shadow if self._is_shadow else self._serving)
                is_again = is_current and installed.version == self._entry.version
                asked_again = is_again and self._entry.sequence > 0
                is_tried = installed is self._serving or installed is self._shadow
                if not (asked_again and is_doubtful(earlier.race)) and (
                    kept := member.keep(earlier, serves=is_tried and not is_again)
                ):
                    return kept
                break
            member.wait_if_busy()
        return None

    def _as_they_serve(self, names: list[str]) -> dict[str, InstalledVersion]:
        """Read kept races again, since the audit may have demoted a winner meanwhile."""
        pointer = self._store.sound_pointer(self._model)
        serving = pointer.active.each_member().values() if pointer else ()
        return {name: it for name in names for it in serving if self._members[name].can_keep(it)}

    def _must_adapt(self, name: str) -> bool:
        if self._active is None or self._held is None or self._is_shadow:
            return False
        return self._members[name].must_adapt(self._held.each_member()[name])

    def _race_files_at_hand(self, name: str) -> InstalledVersion:
        with self._working_on(name):
            return self._members[name].race_files_at_hand()

    def _race(self, name: str) -> InstalledVersion:
        serving = self._serving if self._active else None
        last = find_member(serving.each_member(), name) if serving else None
        replaced = find_member(self._active.members, name) if self._active else None
        with self._working_on(name):
            self._raced[name] = self._members[name].race(
                last, replaced.manifest if replaced else None
            )
        return self._raced[name]

    @contextmanager
    def _working_on(self, name: str) -> Iterator[None]:
        """Name the member in the progress lines, and in the reason for a failure."""
        self._job.member = name
        try:
            yield
        except (RejectedError, PostponedError) as error:
            if name != ONLY:
                error.args = (f"{full_name(self._model, name)}: {error}",)
            if isinstance(error, RejectedError):
                error.member = name
            raise
        finally:
            self._job.member = ONLY

    def _switch(self, ready: Mapping[str, InstalledVersion]) -> None:
        entry, version = self._entry, self._release.version
        self._job.say(
            f"{'storing the shadow' if self._is_shadow else 'switching to'} {short(version)}"
        )
        members = {name: replace(ready[name], catalog=None) for name in self._members}
        whole = InstalledVersion(version, Race(), members=members)
        installed = replace(
            RacePolicy.of(entry).applied_to(whole if self._release.manifests else members[ONLY]),
            catalog=entry.catalog or (self._held.catalog if self._held else None),
        )
        self._store.switch(entry.model, installed, entry.undoes.version if entry.undoes else None)
