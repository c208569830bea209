"""Counts the bytes that a device will fetch, by the choices that its agent makes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from host_tools.connection.hub.client import HubClient
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.deployment.comparing.running import RunningVersion, open_version
from host_tools.deployment.preview.changes import active_on
from sdk.base.formats import is_digest, model_of, shadow_of
from sdk.base.progress import ignore_progress
from sdk.bench.candidates import list_candidates
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import Manifest, Variant
from sdk.bundle.release import Member, Release, find_member
from sdk.errors import EdgeError
from sdk.hardware.capability import Capability
from sdk.protocol import wire
from sdk.protocol.features import GUARD
from sdk.protocol.messages import Catalog, Entry, Installed, Parcel, Report
from sdk.runtimes.backends import BACKENDS
from sdk.store.policy import RacePolicy
from sdk.store.race_results import Race, RaceVerdict

# A candidate with one of these verdicts was never run, so its file was not fetched.
_UNRACED = (RaceVerdict.SKIPPED, RaceVerdict.UNAVAILABLE, RaceVerdict.UNPROVEN)


class Download(NamedTuple):
    size: int
    # True if the device's runtimes are not known, so that every variant is counted.
    at_most: bool = False


class Downloads:
    def __init__(self, session: Session, hub: HubClient | None) -> None:
        self._session, self._hub = session, hub
        self._releases: dict[str, Release | None] = {}
        self._parcels = cache(self._read_parcels)

    def release(self, installed: Installed) -> Release | None:
        """Return a version's manifests, from this host, the blob store or the hub."""
        if (version := installed.version) not in self._releases:
            self._releases[version] = None
            running = RunningVersion(version, (), installed.catalog, is_rollback=False)
            with self._session.version_store.staging() as folder, suppress(EdgeError):
                if is_digest(version):
                    held = open_version(self._session, self._hub, running, folder, ignore_progress)
                    self._releases[version] = held.release
        return self._releases[version]

    def of(self, peer: Peer, entry: Entry, catalog: Blob) -> Download:
        """Return what the device fetches for `entry`, if that names `catalog`."""
        version = entry.version or ""
        release = self.release(Installed(version))
        assert release is not None
        report = peer.report
        known = report if report and report.capabilities and GUARD in report.features else None
        needed = [version, *(each.sha256 for each in (*release.manifests, *release.files.values()))]
        for name, member in release.members.items():
            variants = self._variants(peer, known, entry, name, member)
            golden = member.manifest.golden.replayed_blobs if variants else ()
            needed += [it.sha256 for it in (*golden, *(b for each in variants for b in each.blobs))]
        held = set(self._held(peer, entry.model))
        if not (lacking := set(needed) - held):
            return Download(0)
        size, parcels, at_hand = catalog.size, self._parcels(version, catalog), held | lacking
        if not lacking <= parcels.keys():  # The catalog has only what the update changes.
            whole = self._session.version_store.catalog(version, None, ignore_progress)
            size, parcels = size + whole.size, self._parcels(version, whole) | parcels
        for file in lacking:
            usable = (it for it in parcels[file] if it.base is None or it.base.sha256 in at_hand)
            size += sum(blob.size for blob in min(usable, key=lambda it: it.data.size).blobs)
        return Download(size, at_most=known is None)

    def _variants(
        self, peer: Peer, report: Report | None, entry: Entry, name: str, member: Member
    ) -> list[Variant]:
        """Return the variants that the device needs for one member's race."""
        manifest, policy = member.manifest, RacePolicy.of(entry)
        for each in _installed(peer, entry.model):
            versions = (it.version for it in each.each_member().values())
            if member.version in versions and RacePolicy.of(each) == policy:
                return []  # It keeps that race.
        if report is None:
            return [*manifest.variants, *manifest.fallbacks]
        last, cores = self._last_race(peer, entry, name), report.board.cores or 1
        if last:  # A report does not say how many of the cores the agent may use.
            cores = max((each.threads or 1 for each in last[0].candidates), default=cores)
        eligible = list_candidates(manifest, _all_backends(report), entry.require, cores)
        shortened = eligible.after_retrain(*last, manifest) if last else None
        if shortened and shortened.specs:
            eligible = shortened
        reserves = eligible.reserves(manifest.target)
        return eligible.needs([each for each in eligible.specs if each not in reserves])

    def _last_race(self, peer: Peer, entry: Entry, name: str) -> tuple[Race, Manifest] | None:
        """Return the race and the manifest of the member that `name` replaces."""
        serving = active_on(peer, model_of(entry.model))
        if serving is None or RacePolicy.of(serving) != RacePolicy.of(entry):
            return None
        last, release = find_member(serving.each_member(), name), self.release(serving)
        replaced = find_member(release.members, name) if release else None
        return (last.race, replaced.manifest) if last and last.race and replaced else None

    def _held(self, peer: Peer, name: str) -> Iterator[str]:
        """Yield the hashes of the files that the device has of the model's other versions."""
        for installed in _installed(peer, name):
            if (release := self.release(installed)) is None:
                continue
            yield installed.version
            blobs, races = [*release.manifests, *release.files.values()], installed.each_member()
            for member, (manifest, _) in release.members.items():
                race = (races[member].race if member in races else None) or Race()
                raced = (it for it in race.candidates if it.runtime and it.verdict not in _UNRACED)
                names = {each.variant for each in (*raced, *race.fallbacks)}
                blobs += manifest.golden.replayed_blobs
                for variant in (*manifest.variants, *manifest.fallbacks):
                    blobs += variant.blobs if variant.name in names else ()
            yield from (blob.sha256 for blob in blobs)

    def _read_parcels(self, version: str, catalog: Blob) -> dict[str, list[Parcel]]:
        path = self._session.version_store.files(version, catalog)[catalog]
        by_file = defaultdict(list)
        for parcel in wire.decode(path.read_bytes(), Catalog).parcels:
            by_file[parcel.file.sha256].append(parcel)
        return dict(by_file)


def _installed(peer: Peer, name: str) -> list[Installed]:
    reports = filter(None, map(peer.model, (model_of(name), shadow_of(model_of(name)))))
    return [each for report in reports for each in (report.active, report.previous) if each]


def _all_backends(report: Report) -> list[Capability]:
    """A report lists only the backends that work."""
    found = {(each.runtime, each.provider): each for each in report.capabilities}
    pairs = ((each.runtime, each.provider) for each in BACKENDS)
    return [found.get(pair) or Capability(*pair, available=False) for pair in pairs]
