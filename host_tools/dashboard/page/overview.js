// The fleet at a glance, for one model at a time.

import { h } from "./dom.js";
import { count, latency, median, number } from "./format.js";
import { latencyCards } from "./latency.js";
import { choices } from "./parts.js";
import { membersCard, releaseOf, withMembers } from "./release.js";
import { rolloutCard } from "./rollout.js";
import { link, route } from "./route.js";
import { FILTERS, deviceTable } from "./table.js";

export function overview(feed) {
  const devices = [...feed.devices.values()].sort((a, b) => (a.name < b.name ? -1 : 1));
  const known = [...devices.flatMap((device) => withMembers(device.models)), ...feed.rollouts];
  const models = [...new Set(known.map((each) => each.model))].sort();
  const chosen = [route().model, feed.rollouts[0]?.model, models[0]].find((name) => models.includes(name));
  const rows = devices.map((device) => ({ device, model: withMembers(device.models).find((each) => each.model === chosen) }));
  const rollout = feed.rollouts.find((each) => each.model === releaseOf(chosen));
  const releases = rows.map((row) => row.model).filter((model) => model?.members.length);
  return h("main",
    h("div.heading",
      h("h1", { tabindex: -1 }, "Fleet"),
      models.length > 1 && choices("Model", models.map((name) => [name, link({ model: name }), name === chosen]))),
    tiles(rows, chosen),
    h("div.stack",
      rollout && rolloutCard(rollout, rows.filter((row) => row.model)),
      releases.length ? membersCard(releases) : chosen ? latencyCards(feed, chosen) : nothingDeployed(devices[0].target)),
    deviceTable(rows));
}

function tiles(rows, chosen) {
  const size = (filter) => rows.filter(FILTERS[filter][1]).length;
  const online = rows.filter(({ device }) => device.link === "online").length;
  const unknown = rows.filter(({ device }) => device.link === "unknown").length;
  const serving = rows.filter(({ model }) => model?.version);
  const versions = new Set(serving.map(({ model }) => model.version));
  const timed = serving.map(({ model }) => model.live_p50_ms).filter((ms) => ms !== null);
  const needy = size("attention");
  return h("div.tiles",
    unknown
      ? tile("Online", "?", `of ${count(rows.length, "device")}`)
      : tile("Online", number(online), `of ${count(rows.length, "device")}`, size("offline") > 0 && { show: "offline" }),
    tile(chosen ? `Serving ${chosen}` : "Serving", number(serving.length),
      `${count(versions.size, "version")}, ${number(size("pending"))} pending`, size("pending") > 0 && { show: "pending" }),
    tile("Need attention", number(needy), needy ? "failed, or in trouble" : "nothing reported",
      needy > 0 && { show: "attention" }, needy > 0 && "warn"),
    serving.some(({ model }) => model.members.length) ? callsTile(serving) : tile("Live latency", latency(median(timed)),
      timed.length ? `median of ${count(timed.length, "device")}` : "no calls reported yet", timed.length > 0 && { sort: "live" }));
}

function callsTile(serving) {
  const calls = serving.reduce((sum, { model }) => sum + model.calls, 0);
  return tile("Calls", number(calls), "to all its models", calls > 0 && { sort: "calls" });
}

/** With `view`, the tile links to the table with that filter or order. */
function tile(title, value, detail, view, tone) {
  return h(view ? "a.tile" : "div.tile", { href: view && link({ show: null, q: null, ...view }) },
    h("span.muted", title), h("strong", { class: tone }, value), h("small.muted", detail));
}

function nothingDeployed(target) {
  return h("section.card", h("h2", "Nothing is deployed yet"),
    h("pre", `edge deploy MODEL.onnx --target ${target} --samples SAMPLES.npz`));
}
