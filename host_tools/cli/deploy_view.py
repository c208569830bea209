"""How builds and deployments are shown."""

from host_tools.cli.forms_view import MEASURES
from host_tools.cli.output import PlainConsole, table
from host_tools.fleet.bundles import Build, BuiltBundle, VariantSummary
from host_tools.fleet.delivery import DeviceOutcome
from host_tools.fleet.deployment import Deployment
from host_tools.fleet.withdrawal import Withdrawal
from sdk.bundle.manifest import Accuracy
from sdk.interface import Interface, format_shape
from sdk.race_results import Candidate
from sdk.text import format_size

_STYLES = {"selected": "bold green", "active": "bold green", "removed": "bold green"}


def render_bundle(console: PlainConsole, built: BuiltBundle) -> None:
    _render_preparation(console, built)
    rows = table("variant", "size>", "accuracy", "verdict")
    for each in built.variants:
        verdict = f"{each.verdict}: {each.reason}" if each.reason else each.verdict
        rows.add_row(each.variant, *_size_and_accuracy(each), verdict)
    console.print(rows)
    _render_legend(console, built)
    _render_notes(console, built)
    console.line_of(
        f"\nWrote {built.path}: '{built.model}' {built.version} for {built.target}, "
        f"{format_size(built.size)}. Send it with `edge deploy {built.path}`."
    )


def render_deployment(console: PlainConsole, deployment: Deployment) -> None:
    _render_preparation(console, deployment)
    for device in deployment.devices:
        if device.accelerator_unused:
            rehearsal = " This is a rehearsal: this computer is not the board." * (
                device.name == "local" and deployment.target != "local"
            )
            console.line_of(
                f"{device.name}: the accelerator is NOT used.{rehearsal} "
                f"{device.accelerator_unused}\n",
                style="bold yellow",
            )
        if device.candidates:
            _render_race(console, deployment, device)
        subject = f"'{deployment.model}' {deployment.version}"
        console.line_of(_headline(subject, device), style=_STYLES.get(device.state, "bold red"))
        if device.under_load:
            console.print(
                "Other work kept it busy, so the timings are rough. Deploy again to retime."
            )
    _render_notes(console, deployment)
    if any(device.state == "active" for device in deployment.devices):
        console.print("\nCall it from Python, on the device:\n")
        for line in _call_lines(deployment.model, deployment.interface):
            console.line_of(f"    {line}")


def render_withdrawal(console: PlainConsole, withdrawal: Withdrawal) -> None:
    for device in withdrawal.devices:
        subject = f"'{withdrawal.model}' {withdrawal.versions.get(device.name, '')}".strip()
        console.line_of(_headline(subject, device), style=_STYLES.get(device.state, "bold red"))


def describe_placement(candidate: Candidate) -> str:
    if candidate.provider is None:
        return ""
    if candidate.provider == "cpu":
        return f"cpu x{candidate.threads}" if candidate.p50_ms else "cpu"
    native = candidate.runtime in (candidate.provider, "litert")
    name = candidate.provider if native else f"{candidate.provider} in {candidate.runtime}"
    if candidate.graph_share is None:
        return name
    return f"{name}, {candidate.graph_share:.0%} of the graph"


def describe_latency(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    return f"{milliseconds:.3g} ms" if milliseconds < 1000 else f"{milliseconds:.0f} ms"


def _render_race(console: PlainConsole, build: Build, device: DeviceOutcome) -> None:
    variants = {each.variant: each for each in build.variants}
    rows = table("variant", "size>", "accuracy", "runs on", "latency>", "verdict")
    # A variant's best thread count speaks for the others; --json has them all.
    best: dict[tuple[str | None, ...], Candidate] = {}
    for each in device.candidates:
        best.setdefault((each.variant, each.runtime, each.provider), each)
    remarks: dict[str, dict[str, None]] = {}
    listed = set()
    for each in best.values():
        place, verdict = describe_placement(each), each.verdict
        # A runtime that is missing is missing for every variant: say so once, below.
        no_runtime = verdict == "unavailable" and each.runtime is not None
        if verdict == "slower" and each.reason:
            verdict = each.reason
        elif each.reason:
            subject = place if no_runtime else " on ".join(filter(None, (each.variant, place)))
            remarks.setdefault(each.reason, {})[subject] = None
        if not (no_runtime and each.variant in listed):
            listed.add(each.variant)
            cells = (*_size_and_accuracy(variants.get(each.variant)), place)
            latency, style = describe_latency(each.p50_ms), _STYLES.get(each.verdict)
            rows.add_row(each.variant, *cells, latency, verdict, style=style)
    console.print(rows)
    console.line()
    for reason, subjects in remarks.items():
        console.line_of(f"{', '.join(subjects)}: {reason}", style="dim")
    _render_legend(console, build)
    console.line()


def _headline(subject: str, device: DeviceOutcome) -> str:
    line = f"{device.name}: {subject} is {device.state.replace('_', ' ')}"
    if device.selected is None:
        return f"{line}. {device.reason or ''}".strip()
    winner = device.selected
    line += f" as {winner.variant} on {winner.provider}, {describe_latency(winner.p50_ms)}"
    if device.speedup and (winner.variant, winner.provider) != ("onnx-fp32", "cpu"):
        line += f", {device.speedup:.1f}x the speed of plain fp32"
    return f"{line}. {format_size(device.bytes_received)} sent."


def _size_and_accuracy(variant: VariantSummary | None) -> tuple[str, str]:
    size = format_size(variant.size) if variant and variant.size else ""
    return size, _accuracy(variant.accuracy) if variant and variant.accuracy else ""


def _accuracy(accuracy: Accuracy) -> str:
    if accuracy.measure == "snr":
        return f"{accuracy.value:.0f} dB"
    low, high = accuracy.interval or (None, None)
    return f"{accuracy.value:.2f}" + ("" if low is None else f" ({low:.2f} to {high:.2f})")


def _render_legend(console: PlainConsole, build: Build) -> None:
    checks = {each.accuracy.measure: each.accuracy for each in build.variants if each.accuracy}
    for measure, check in checks.items():
        inputs = f"{check.samples} {'synthetic inputs' if check.synthetic else 'held-out samples'}"
        meaning = (
            f"{MEASURES.get(measure, measure)} in points (95% interval), limit {check.limit:g}"
        )
        if measure == "snr":
            meaning = f"signal to noise against the original, at least {check.limit:g} dB"
        console.line_of(f"Accuracy: {meaning}, on {inputs}.", style="dim")


def _render_preparation(console: PlainConsole, build: Build) -> None:
    if build.interface.preparation is not None:
        console.print(f"Images are prepared so: {build.interface.preparation}.\n")


def _render_notes(console: PlainConsole, build: Build) -> None:
    notes = [f"{each.variant}: {note}" for each in build.variants for note in each.notes]
    for note in (*notes, *build.notes):
        console.line_of(f"Note: {note}", style="dim")


def _call_lines(name: str, interface: Interface) -> list[str]:
    def variable(text: str, otherwise: str) -> str:
        return text if text.isidentifier() and text.islower() and text != "sdk" else otherwise

    inputs, outputs = interface.inputs, interface.outputs
    if len(inputs) == 1:
        result = variable(outputs[0].name, "output") if len(outputs) == 1 else "outputs"
        call = f'{result} = sdk.infer("{name}", {variable(inputs[0].name, "array")})'
        return ["import sdk", f"{call}  # {inputs[0].dtype} {format_shape(inputs[0].shape)}"]
    entries = [
        f"    {spec.name!r}: {variable(spec.name, f'array{n}')},"
        f"  # {spec.dtype} {format_shape(spec.shape)}"
        for n, spec in enumerate(inputs)
    ]
    return ["import sdk", f'outputs = sdk.infer("{name}", {{', *entries, "})"]
