// One device: its board, and for one of its models the race and the live metrics.

import { h } from "./dom.js";
import { driftCard } from "./drift.js";
import { latency, number } from "./format.js";
import { latencyCards } from "./latency.js";
import { badge, callout, card, choices, linkState, note, tags, version } from "./parts.js";
import { raceChart } from "./race.js";
import { membersCard, releaseOf, withMembers } from "./release.js";
import { link, route } from "./route.js";
import { shadowCard } from "./shadow.js";

export function deviceView(feed, name) {
  const row = feed.devices.get(name);
  const back = (!row || feed.devices.size > 1) && h("a.back", { href: link({ device: null }) }, "← All devices");
  if (!row) return h("main", back, h("h1", { tabindex: -1 }, name), note("No device of this name is enrolled."));
  const detail = feed.device(name);
  const status = detail?.status;
  const chosen = route().model ?? feed.rollouts[0]?.model;
  const models = withMembers(status?.models ?? []);
  const model = models.find((each) => each.model === chosen) ?? models[0];
  return h("main",
    back,
    h("div.heading",
      h("h1", { tabindex: -1 }, name), linkState(row), tags(row),
      models.length > 1 && choices("Model",
        models.map((each) => [each.model, link({ model: each.model }), each === model]))),
    status ? h("p.facts.muted", facts(status).map((fact) => h("span", fact))) : note(detail?.error ?? "Loading…"),
    h("div.alerts", row.alerts.map((alert) => callout("warn", alert))),
    model && modelCards(feed, row, model, detail.lost_races),
    status && !model && card("No models", null,
      note("Deploy one with ", h("code", `edge deploy MODEL.onnx --device ${name}`), ".")));
}

function facts({ target, board, sensors, agent }) {
  return [
    board?.model ?? `target ${target}`,
    board?.os,
    board?.jetpack && `JetPack ${board.jetpack}`,
    board && `${board.cores} cores`,
    board?.memory_bytes && `${(board.memory_bytes / 2 ** 30).toFixed(1)} GiB`,
    agent && `agent ${agent}`,
    Number.isFinite(sensors?.temperature_c) && `${sensors.temperature_c} °C`,
    sensors?.power_w && `${sensors.power_w} W`,
    sensors?.power_mode && `power mode ${sensors.power_mode}`,
  ].filter(Boolean);
}

function modelCards(feed, row, model, lostRaces) {
  const own = row.models.find((each) => each.model === releaseOf(model.model));
  const wanted = own?.wanted;
  const isRelease = model.members.length > 0;
  const lost = Object.hasOwn(lostRaces, model.model) && lostRaces[model.model];
  const calm = ["active", "pending"].includes(model.state);
  return [
    card([model.model, " ", version(model.version)], badge(model.state),
      calm && model.reason && callout("busy", model.state === "pending" && wanted && [version(wanted), " "], model.reason),
      metrics(model)),
    isRelease && own && membersCard([own]),
    shadowCard(model),
    driftCard(row, model),
    model.candidates.length > 0 && card("The race", h("span.muted", `Latency is the median time of a call on this device${timedOn(model)}`),
      raceChart(model.candidates)),
    lost && card(["The race that rejected ", version(wanted)], null, raceChart(lost.candidates)),
    !isRelease && latencyCards(feed, model.model, row.name),
  ];
}

function metrics({ figures: live, selected, previous_version, members }) {
  // The calls of a release's models take very different times, so only each model has percentiles.
  const isModel = !members.length;
  const items = [
    isModel && ["Runs as", selected?.variant ?? "–"],
    ["Health", live?.health ?? "–"],
    ["Calls", number(live?.calls ?? 0)],
    ["Errors", number(live ? live.errors + live.crashes + live.nans : 0)],
    ["Unchecked", number(live?.unchecked_calls ?? 0)],
    live?.findings?.audit && ["Audited loss", auditedLoss(live.findings.audit)],
    isModel && ["p50", latency(live?.p50_ms)],
    isModel && ["p95", latency(live?.p95_ms)],
    isModel && ["p99", latency(live?.p99_ms)],
    ["Previous", version(previous_version)],
  ];
  return h("dl.metrics", items.filter(Boolean).map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}

function auditedLoss({ reference, why_not_original: why, calls, loss, limit }) {
  if (!reference) return h("span", { title: why }, "not audited");
  const title = `Against the ${reference}, over ${number(calls)} distinct calls${why ? `: ${why}` : ""}`;
  return h("span", { title }, loss === null ? "–" : `${loss} of ${limit} points`, h("small.muted", ` vs ${reference}`));
}

function timedOn({ candidates: [best] }) {
  return best.timed_on ? `, for ${best.timed_on}` : "";
}
