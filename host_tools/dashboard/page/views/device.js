// One device: its troubles and its board, and all that is known of one of its models.

import { ageOf, ago } from "../base/ages.js";
import { h } from "../base/dom.js";
import { latency, number, size } from "../base/format.js";
import { badge, callout, card, choices, isFollowed, linkState, metrics, note, pill, prose, tags, version } from "../base/parts.js";
import { link, route } from "../base/route.js";
import { deviceAttention } from "../cards/attention.js";
import { findingCards } from "../cards/findings.js";
import { latencyCards } from "../cards/latency.js";
import { raceChart } from "../cards/race.js";
import { membersCard, withMembers } from "../cards/release.js";
import { timelineCard } from "../cards/timeline.js";
import { figureNotes } from "./source.js";

export function deviceView(feed, name) {
  const device = feed.devices.get(name);
  const back = (!device || feed.devices.size > 1) && h("a.back", { href: link({ device: null }) }, "← All devices");
  if (!device) return h("main", back, h("h1", { tabindex: -1 }, name), note("No device of this name is enrolled."));
  const { status, details, error } = feed.device(name) ?? {};
  const chosen = route().model ?? feed.rollouts[0]?.model;
  const models = withMembers(status?.models ?? []);
  const model = models.find((each) => each.model === chosen) ?? models[0];
  const row = withMembers(device.models).find((each) => each.model === model?.model);
  return h("main",
    back,
    h("div.heading",
      h("h1", { tabindex: -1 }, name), linkState(device), tags(device.tags),
      models.length > 1 && choices("Model",
        models.map((each) => [each.model, link({ model: each.model }), each === model]))),
    status ? h("p.facts.muted", facts(status, device).map((fact) => h("span", fact))) : !error && note("Loading…"),
    error && !feed.lostAt && callout("warn", "This device's details cannot be refreshed. ", prose(error)),
    deviceAttention(device),
    device.upgrading && callout("busy", prose(device.upgrading)),
    row && modelCards(feed, { device, model: row }, model, details[model.model]),
    status && !model && card("No models", null,
      note("Deploy one with ", h("code", `edge deploy MODEL.onnx --device ${name}`), ".")),
    (model || chosen) && timelineCard(feed, model?.model ?? chosen, [{ device, model: row }], name));
}

function facts({ target, board, sensors, agent, agent_behind, free_disk }, { name, answered_at }) {
  const readings = [
    free_disk !== null && `${size(free_disk)} of free disk`,
    Number.isFinite(sensors?.temperature_c) && `${sensors.temperature_c} °C`,
    sensors?.power_w && `${sensors.power_w} W`,
    sensors?.power_mode && `power mode ${sensors.power_mode}`,
  ].filter(Boolean);
  const when = name === "local" ? "now" : answered_at ? ago(answered_at) : "in its last report";
  return [
    board?.model ?? `target ${target}`,
    board?.os,
    board?.jetpack && `JetPack ${board.jetpack}`,
    board && `${board.cores} cores`,
    board?.memory_bytes && `${(board.memory_bytes / 2 ** 30).toFixed(1)} GiB`,
    agent && `agent ${agent}${agent_behind ? ", older than this computer's" : ""}`,
    readings.length > 0 && `${readings.join(", ")} (${when})`,
  ].filter(Boolean);
}

/** `model` is the whole status of `row.model`. */
function modelCards(feed, row, model, detail) {
  const isRelease = model.members.length > 0;
  const age = model.version && ageOf(row);
  const timedOn = detail.race[0]?.candidate.timed_on;
  return [
    card([model.model, " ", version(model.version)], h("span.line", age && h("small.age.muted", `Figures ${age.text}`), servingBadge(row, model)),
      otherVersion(model),
      model.version && figures(model),
      model.version && figureNotes(feed, [row.device])),
    isRelease && membersCard([row]),
    findingCards(model, detail, age),
    detail.lost_race.length > 0 && card(["The race that rejected ", version(model.given_version)], null, raceChart(detail.lost_race)),
    detail.race.length > 0 &&
      card(["The race of ", version(model.version)],
        h("span.muted", `The median time of a call when it was installed${timedOn ? `, for ${timedOn}` : ""}`), raceChart(detail.race)),
    !isRelease && latencyCards(feed, model.model, row.device.name),
  ];
}

const isAboutAnother = ({ state }) => ["pending", "rejected", "rolled_back"].includes(state);

/** The badge beside the version that serves, which a failed or pending update does not change. */
function servingBadge({ device }, model) {
  if (!model.version) return pill("idle", "Nothing serves");
  if (!isFollowed(device)) return pill("idle", "Served when last seen");
  if (model.state === "damaged") return badge(model.state);
  return pill(model.problem ? "warn" : "good", "Serving");
}

function otherVersion(model) {
  if (!isAboutAnother(model)) return null;
  return h("p.given.line",
    badge(model.state),
    h("span", model.given_version ? version(model.given_version) : model.given_at && "Its removal",
      model.given_at && h("span.muted", ` was sent ${ago(model.given_at)}. `),
      model.state === "pending" && model.reason && prose(model.reason)));
}

function figures({ figures: live, selected, previous_version, app_versions, members }) {
  // The calls of a release's models take very different times, so only each model has percentiles.
  const isModel = !members.length;
  return metrics([
    isModel && ["Runs as", selected?.variant ?? "–"],
    ["Health", live?.health ?? "–"],
    ["Calls", number(live?.calls ?? 0)],
    ["Errors", number(live ? live.errors + live.crashes + live.nans : 0)],
    ["Unchecked", number(live?.unchecked_calls ?? 0)],
    isModel && ["p50", latency(live?.p50_ms)],
    isModel && ["p95", latency(live?.p95_ms)],
    isModel && ["p99", latency(live?.p99_ms)],
    ["Apps run", app_versions.length ? app_versions.map((each) => [version(each), " "]) : "–"],
    ["Previous", version(previous_version)],
  ]);
}
