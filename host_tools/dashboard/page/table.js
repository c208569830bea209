// The devices as a table, with search, filters and sorting.

import { h } from "./dom.js";
import { count, latency, number, placement } from "./format.js";
import { badge, card, choices, linkState, note, tags, version } from "./parts.js";
import { link, route } from "./route.js";

const PAGE = 50;
const byName = new Intl.Collator("en", { numeric: true }).compare;

export const FILTERS = {
  all: ["All", () => true],
  attention: ["Attention", ({ device }) => device.alerts.length > 0],
  pending: ["Pending", ({ model }) => model?.state === "pending"],
  offline: ["Offline", ({ device }) => device.link === "offline"],
};
// Each column has a heading and, if it can be sorted, a function that gives a row's sort key.
const COLUMNS = {
  name: ["Device", () => 0],
  link: ["Link", ({ device }) => (device.link === "online" ? Infinity : Date.parse(device.last_seen) || 0)],
  state: ["State", ({ device, model }) => (device.alerts.length ? 0 : model?.state === "pending" ? 1 : 2)],
  version: ["Serves"],
  variant: ["Runs as"],
  race: ["Race", ({ model }) => -(model?.winner?.p50_ms ?? 0)],
  live: ["Live p50", ({ model }) => -(model?.live_p50_ms ?? 0)],
  calls: ["Calls", ({ model }) => -(model?.calls ?? 0)],
};

/** `rows` are `{device, model}`, where a device may lack the model. */
export function deviceTable(rows) {
  const { q = "", show, sort, rows: asked } = route();
  const filter = Object.hasOwn(FILTERS, show) ? show : "all";
  const order = Object.hasOwn(COLUMNS, sort) && COLUMNS[sort][1] ? sort : "state";
  const rank = COLUMNS[order][1];
  const words = q.toLowerCase().split(/\s+/).filter(Boolean);
  const found = rows.filter((row) => words.every((word) => searchable(row).includes(word)));
  const matching = found.filter(FILTERS[filter][1])
    .sort((a, b) => rank(a) - rank(b) || byName(a.device.name, b.device.name));
  const shown = matching.slice(0, Math.max(Number(asked) || 0, PAGE));
  return card("Devices", null,
    h("div.tools",
      h("input", {
        id: "search", type: "search", value: q, autocomplete: "off", spellcheck: "false",
        placeholder: "Search names, tags, versions…  ( / )", "aria-label": "Search devices",
      }),
      choices("Filter", Object.entries(FILTERS).map(([name, [label, keep]]) => [
        [`${label} `, h("span.muted", number(found.filter(keep).length))],
        link({ show: name, rows: null }),
        name === filter,
      ]))),
    h("table",
      h("thead", h("tr", Object.entries(COLUMNS).map(([name, [label, sorts]]) =>
        h("th", { class: name, scope: "col", "aria-sort": name === order && "other" },
          sorts ? h("a", { href: link({ sort: name }) }, label) : label)))),
      h("tbody", shown.map(tableRow))),
    !matching.length && note("No device matches. ", h("a", { href: link({ q: null, show: null }) }, "Show all")),
    shown.length < matching.length && note(`${number(shown.length)} of ${number(matching.length)}. `,
      h("a", { href: link({ rows: shown.length + 4 * PAGE }) }, "Show more")));
}

function tableRow({ device, model }) {
  const remark = device.alerts[0]?.replace(`${model?.model}: `, "") ?? model?.reason;
  return h("tr",
    h("td.name", h("a.device", { href: link({ device: device.name }) }, device.name), tags(device)),
    h("td.link", linkState(device)),
    h("td.state", h("div.line", model ? badge(model.state) : h("span.muted", "–"),
      remark && h("span.remark", { class: device.alerts.length ? "warn" : "muted", title: remark }, remark))),
    h("td.version", version(model?.version)),
    h("td.variant", { title: model?.winner && placement(model.winner) }, model?.winner?.variant ?? members(model),
      model?.winner && h("span.muted", ` ${runsOn(model.winner)}`)),
    h("td.race", latency(model?.winner?.p50_ms)),
    h("td.live", latency(model?.live_p50_ms)),
    h("td.calls", model ? number(model.calls) : "–"));
}

const members = (model) => (model?.members.length ? count(model.members.length, "model") : "–");
const runsOn = ({ runtime, provider }) => (runtime === "openvino" ? runtime : provider);

function searchable({ device, model }) {
  const { name, target, board, link, alerts } = device;
  const tagged = Object.entries(device.tags).map((tag) => tag.join("="));
  const about = [model?.state, model?.version, model?.wanted, model?.reason, model?.winner?.variant, model?.winner && placement(model.winner)];
  return [name, target, board, link, ...tagged, ...alerts, ...about].join(" ").toLowerCase();
}
