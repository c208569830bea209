// The fleet at a glance: what needs attention, and then one model at a time.

import { oldestOf } from "../base/ages.js";
import { h } from "../base/dom.js";
import { byName, count, latency, median, number, sum } from "../base/format.js";
import { choices, toneOf } from "../base/parts.js";
import { link, route } from "../base/route.js";
import { attentionCard } from "../cards/attention.js";
import { checkCards } from "../cards/checks.js";
import { latencyCards } from "../cards/latency.js";
import { membersCard, releaseOf, withMembers } from "../cards/release.js";
import { rolloutCard } from "../cards/rollout.js";
import { FILTERS, deviceTable } from "../cards/table.js";
import { timelineCard } from "../cards/timeline.js";
import { figureNotes, lapse } from "./source.js";

export function overview(feed) {
  const devices = [...feed.devices.values()].sort((a, b) => byName(a.name, b.name));
  const known = [...devices.flatMap((device) => withMembers(device.models)), ...feed.rollouts];
  const models = [...new Set(known.map((each) => each.model))].sort();
  const chosen = [route().model, feed.rollouts[0]?.model, models[0]].find((name) => models.includes(name));
  const rows = devices.map((device) => ({ device, model: withMembers(device.models).find((each) => each.model === chosen) }));
  const holding = rows.filter((row) => row.model);
  const rollout = feed.rollouts.find((each) => each.model === releaseOf(chosen));
  const releases = holding.filter(({ model }) => model.members.length);
  return h("main",
    attentionCard(devices),
    h("div.heading",
      h("h1", { tabindex: -1 }, "Fleet"),
      models.length > 1 && choices("Model", models.map((name) => [name, link({ model: name }), name === chosen]))),
    h("div.tiles", onlineTile(rows), servingTile(rows, chosen), attentionTile(feed, devices), figuresTile(holding)),
    figureNotes(feed, holding.map((row) => row.device)),
    rollout && rolloutCard(rollout, holding),
    checkCards(holding),
    releases.length ? membersCard(releases) : chosen ? latencyCards(feed, chosen) : nothingDeployed(devices[0].target),
    chosen && timelineCard(feed, chosen, rows),
    deviceTable(rows));
}

const sizeOf = (rows, filter) => rows.filter(FILTERS[filter][1]).length;

function onlineTile(rows) {
  const { online = [], unknown, idle } = Object.groupBy(rows, ({ device }) => device.link);
  const detail = `of ${count(rows.length, "device")}${idle ? `, and ${number(idle.length)} idle` : ""}`;
  return tile("Online", unknown ? "?" : number(online.length), detail, sizeOf(rows, "offline") > 0 && { show: "offline" });
}

function servingTile(rows, chosen) {
  const versions = rows.map(({ model }) => model?.version).filter(Boolean);
  const pending = sizeOf(rows, "pending");
  return tile(chosen ? `Serving ${chosen}` : "Serving", number(versions.length),
    `${count(new Set(versions).size, "version")}, ${number(pending)} pending`, pending > 0 && { show: "pending" });
}

function attentionTile(feed, devices) {
  const gravest = devices.map((device) => device.troubles[0]).filter(Boolean).sort((a, b) => a.rank - b.rank);
  if (gravest.length) return tile("Need attention", number(gravest.length), `of ${count(devices.length, "device")}`, { show: "attention" }, toneOf(gravest[0]));
  const isKnown = !lapse(feed) && devices.every((device) => device.link !== "unknown");
  return tile("Need attention", isKnown ? "0" : "?", isKnown ? "no device reports a trouble" : "the devices cannot be heard");
}

function figuresTile(rows) {
  const serving = rows.filter(({ model }) => model.version);
  const timed = serving.filter(({ model }) => model.p50_ms !== null);
  if (timed.length) {
    return tile("Latency of real calls", latency(median(timed.map(({ model }) => model.p50_ms))),
      [`median of ${count(timed.length, "device")}`, oldestOf(timed)], { sort: "p50" });
  }
  const calls = sum(serving.map(({ model }) => model.calls));
  if (!serving.length) return tile("Calls", "–", "no device serves it");
  return tile("Calls", number(calls), [`counted on ${count(serving.length, "device")}`, oldestOf(serving)], calls > 0 && { sort: "calls" });
}

/** With `view`, the tile links to the table with that filter or order. */
function tile(title, value, detail, view, tone) {
  return h(view ? "a.tile" : "div.tile", { href: view && link({ show: null, q: null, trouble: null, ...view }), "data-key": title },
    h("span.muted", title), h("strong", { class: tone }, value), [detail].flat().map((line) => h("small.muted", line)));
}

function nothingDeployed(target) {
  return h("section.card", h("h2", "Nothing is deployed yet"),
    h("pre", `edge deploy MODEL.onnx --target ${target} --samples SAMPLES.npz`));
}
