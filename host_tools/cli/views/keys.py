"""Prints what the `edge key` commands did."""

from host_tools.cli.output import PlainConsole, some_of, table
from host_tools.enrolment.adoption import KeyDeployments
from host_tools.enrolment.keys import AddedKey, KeyListing, Revocation


def render_keys(console: PlainConsole, listing: KeyListing) -> None:
    console.line_of(f"Fleet {listing.fleet} has the root key {listing.root}.")
    rows = table("name", "may", "key", "")
    for each in listing.keys:
        joins = " ".join([each.target or "", *(f"{k}={v}" for k, v in each.tags.items())])
        may = ", ".join((each.role, *each.rights))
        rows.add_row(each.name, may, each.fingerprint, "revoked" if each.revoked else joins)
    console.print(rows)


def render_added_key(console: PlainConsole, added: AddedKey) -> None:
    may = " and ".join((added.key.role, *added.key.rights))
    console.line_of(f"The key '{added.key.name}' may {may}. It is in {added.path}.", "bold")
    console.line_of("For CI, put that file's text in a secret, and pass it as EDGE_KEY.")
    console.line_of("On another computer, run: edge init --key-file FILE")
    console.line_of("Then delete the file, because it holds secrets.")
    for note in added.notes:
        console.line_of(note, style="yellow")


def render_revocation(console: PlainConsole, result: Revocation) -> None:
    key = result.key
    done = f"'{key.name}' is revoked." if key.revoked else "The root and deploy keys are replaced."
    console.line_of(done, style="bold")
    if result.deployments is not None:
        _render_deployments(console, result.deployments)
    for note in result.notes:
        console.line_of(note, style="yellow")
    if result.unpublished:
        console.line_of(
            f"Devices do not know of this change yet. {result.unpublished}", style="red"
        )


def _render_deployments(console: PlainConsole, deployments: KeyDeployments) -> None:
    fate = "is re-signed" if deployments.adopted else "is cancelled. Deploy it again"
    for model, names in deployments.serving.items():
        console.line_of(
            f"The version of '{model}' that the key deployed keeps serving on {some_of(names, 5)}."
        )
    for model, names in deployments.pending.items():
        console.line_of(f"The key's pending deployment of '{model}' on {some_of(names, 5)} {fate}.")
    for model in deployments.standing:
        console.line_of(f"The key's standing order for '{model}' {fate}.")
