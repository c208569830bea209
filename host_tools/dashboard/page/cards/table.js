// The devices as a table, with search, filters and sorting.

import { ageOf, ago } from "../base/ages.js";
import { h } from "../base/dom.js";
import { byName, count, latency, number, size } from "../base/format.js";
import { badge, card, choices, isFollowed, linkState, note, pill, tags, toneOf, version } from "../base/parts.js";
import { link, route } from "../base/route.js";
import { releaseOf } from "./release.js";

const PAGE = 50;
// This is above the rank of any trouble.
const UNTROUBLED = 1000;

export const FILTERS = {
  all: ["All", () => true],
  attention: ["Attention", ({ device }) => device.troubles.length > 0],
  pending: ["Pending", ({ model }) => model?.state === "pending"],
  offline: ["Offline", ({ device }) => ["offline", "silent"].includes(device.link)],
};
// Each column has a heading, its cell's content and, if it can be sorted, a row's sort key.
const COLUMNS = {
  name: ["Device", ({ device }) => [h("a.device", { href: link({ device: device.name }) }, device.name), " ", tags(device.tags)], () => 0],
  link: ["Link", ({ device }) => linkState(device),
    ({ device }) => (device.link === "online" ? Number.MAX_VALUE : Date.parse(device.last_seen) || 0)],
  state: ["State", state, ({ device, model }) => device.troubles[0]?.rank ?? UNTROUBLED + (model?.state !== "pending")],
  version: ["Serves", serves],
  variant: ["Runs as", runsAs],
  race: ["Race", ({ model }) => latency(model?.race_ms), ({ model }) => -(model?.race_ms ?? 0)],
  p50: ["Real p50", ({ model }) => latency(model?.p50_ms), ({ model }) => -(model?.p50_ms ?? 0)],
  calls: ["Calls", ({ model }) => (model?.version ? number(model.calls) : "–"), ({ model }) => -(model?.calls ?? 0)],
  age: ["Age", (row) => (row.model?.version ? ageOf(row).short : "–"), (row) => (row.model?.version ? -ageOf(row).seconds : 0)],
  agent: ["Agent", agent, ({ device }) => (device.upgrading ? 0 : device.agent_behind ? 1 : 2)],
  disk: ["Free disk", disk, ({ device }) => device.free_disk ?? Number.MAX_VALUE],
};

/** `rows` are `{device, model}`, where a device may lack the model. */
export function deviceTable(rows) {
  const { q = "", show, sort, trouble, rows: asked } = route();
  const filter = Object.hasOwn(FILTERS, show) ? show : "all";
  const order = Object.hasOwn(COLUMNS, sort) && COLUMNS[sort][2] ? sort : "state";
  const rank = COLUMNS[order][2];
  const words = q.toLowerCase().split(/\s+/).filter(Boolean);
  const named = deviceNamed(rows.map((row) => row.device.name), q);
  const found = rows.filter((row) => (!trouble || troubleOf(row, trouble)) && words.every((word) => searchable(row).includes(word)));
  const matching = found.filter(FILTERS[filter][1]).sort((a, b) =>
    (b.device.name === named) - (a.device.name === named) || rank(a) - rank(b) || byName(a.device.name, b.device.name));
  // The row that has the focus stays, even if it is sorted past the end of the page.
  const focused = document.activeElement?.closest(".devices tr")?.dataset.key;
  const shown = matching.filter((row, place) => place < Math.max(Number(asked) || 0, PAGE) || row.device.name === focused);
  const everything = h("a", { href: link({ q: null, show: null, trouble: null }) }, "Show all");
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
    trouble && matching.length > 0 && note(`These devices have the trouble “${troubleOf(matching[0], trouble).heading}”. `, everything),
    h("table.devices",
      h("thead", h("tr", Object.entries(COLUMNS).map(([name, [label, , sorts]]) =>
        h("th", { class: name, scope: "col", title: name === "age" && "The age of the real p50 and the calls", "aria-sort": name === order && "other" },
          sorts ? h("a", { href: link({ sort: name }) }, label) : label)))),
      h("tbody", shown.map((row) => h("tr", { "data-key": row.device.name },
        Object.entries(COLUMNS).map(([name, [label, cell]]) => h("td", { class: name, "data-label": label }, cell(row))))))),
    !matching.length && note("No device matches. ", everything),
    shown.length < matching.length && note(`${number(shown.length)} of ${number(matching.length)}. `,
      h("a", { href: link({ rows: shown.length + 4 * PAGE }) }, "Show more")));
}

/** The device whose whole name was typed, if any. */
export function deviceNamed(names, typed) {
  const wanted = typed.trim();
  return names.find((name) => name === wanted) ?? names.find((name) => name.toLowerCase() === wanted.toLowerCase());
}

const troubleOf = ({ device }, wanted) => device.troubles.find((each) => [each.group, each.heading].includes(wanted));

/** A device with a trouble never looks well, whichever model is on view. */
function state({ device, model }) {
  const marks = new Map(device.troubles.map((each) => {
    const isOther = each.model && releaseOf(each.model) !== releaseOf(model?.model);
    return [isOther ? `${each.heading}: ${each.model}` : each.heading, each];
  }));
  const isPending = model?.state === "pending";
  return h("div.marks",
    [...marks].map(([label, trouble]) => pill(toneOf(trouble), label)),
    !marks.size && (!model ? "–" : !isFollowed(device) ? pill("idle", `Was ${model.state}`) : badge(model.state)),
    isPending && !marks.size && h("small.muted", model.reason));
}

function serves({ model }) {
  const behind = model?.app_versions.filter((each) => each !== model.version) ?? [];
  return [version(model?.version), behind.map((each) => h("small.muted", "app: ", version(each)))];
}

function agent({ device }) {
  const remark = device.upgrading ? "upgrading" : device.agent_behind && "behind";
  return [device.agent ?? "–", remark && [" ", pill(device.upgrading ? "busy" : "idle", remark)]];
}

function disk({ device }) {
  return h("span", { title: device.answered_at ? `Measured ${ago(device.answered_at)}` : "From its last report" }, size(device.free_disk));
}

function runsAs({ model }) {
  if (model?.members.length) return count(model.members.length, "model");
  return model?.variant ? [h("span.word", model.variant), " ", h("span.muted", model.place)] : "–";
}

function searchable({ device, model }) {
  const tagged = Object.entries(device.tags).map((tag) => tag.join("="));
  const troubles = device.troubles.flatMap((each) => [each.heading, each.model, each.text]);
  const about = model ? [model.state, model.version, model.given_version, model.reason, model.variant, model.place] : [];
  return [device.name, device.target, device.board, device.link, device.agent, ...tagged, ...troubles, ...about].join(" ").toLowerCase();
}
