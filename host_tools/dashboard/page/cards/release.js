// A release's models. Each has a view of its own, under a name such as "ocr/rec".

import { oldestOf } from "../base/ages.js";
import { h } from "../base/dom.js";
import { count, latency, median, number, sum } from "../base/format.js";
import { card } from "../base/parts.js";
import { link } from "../base/route.js";

const COLUMNS = [["Model", "name"], ["Runs as", "winner"], ["Race", "race"], ["Real p50", "p50"], ["Calls", "calls"]];

export const withMembers = (models) => models.flatMap((each) => [each, ...each.members]);
export const releaseOf = (name) => name?.split("/")[0];

/** `rows` are `{device, model}`, with the release's row of one device or of many. */
export function membersCard(rows) {
  const members = Map.groupBy(rows.flatMap(({ model }) => model.members), (each) => each.model);
  const lead = rows.length > 1 ? `Times are the median of ${count(rows.length, "device")}, and` : "The figures are";
  return card("Models", h("span.muted", `${lead} ${oldestOf(rows)}`),
    h("table.members",
      h("thead", h("tr", COLUMNS.map(([label, kind]) => h("th", { class: kind, scope: "col" }, label)))),
      h("tbody", [...members].map(memberRow))));
}

function memberRow([name, rows]) {
  const variants = [...new Set(rows.map((each) => each.variant).filter(Boolean))];
  const cells = [
    h("a", { href: link({ model: name }) }, name),
    [variants.join(", ") || "–", rows.length === 1 && rows[0].place && h("span.muted", ` ${rows[0].place}`)],
    latency(median(rows.map((each) => each.race_ms))),
    latency(median(rows.map((each) => each.p50_ms))),
    number(sum(rows.map((each) => each.calls))),
  ];
  return h("tr", { "data-key": name }, COLUMNS.map(([label, kind], place) => h("td", { class: kind, "data-label": label }, cells[place])));
}
