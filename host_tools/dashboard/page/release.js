// A release's models. Each has a view of its own, under a name such as "ocr/rec".

import { h } from "./dom.js";
import { count, latency, median, number, placement } from "./format.js";
import { card } from "./parts.js";
import { link } from "./route.js";

export const withMembers = (models) => models.flatMap((each) => [each, ...each.members]);
export const releaseOf = (name) => name?.split("/")[0];

/** `rows` has the release's row of one device, or of many. */
export function membersCard(rows) {
  const members = rows.flatMap((each) => each.members);
  const names = [...new Set(members.map((each) => each.model))];
  const aside = rows.length > 1 && h("span.muted", `Times are the median of ${count(rows.length, "device")}`);
  return card("Models", aside,
    h("table.members",
      h("thead", h("tr",
        [["Model", "name"], ["Runs as", "winner"], ["Race", "race"], ["Live p50", "live"], ["Calls", "calls"]]
          .map(([label, kind]) => h("th", { class: kind, scope: "col" }, label)))),
      h("tbody", names.map((name) => memberRow(name, members.filter((each) => each.model === name))))));
}

function memberRow(name, rows) {
  const winners = rows.map((each) => each.winner).filter(Boolean);
  const variants = [...new Set(winners.map((each) => each.variant))];
  return h("tr",
    h("td.name", h("a", { href: link({ model: name }) }, name)),
    h("td.winner", variants.join(", ") || "–", winners.length === 1 && h("span.muted", ` ${placement(winners[0])}`)),
    h("td.race", latency(median(winners.map((each) => each.p50_ms)))),
    h("td.live", latency(median(rows.map((each) => each.live_p50_ms)))),
    h("td.calls", number(rows.reduce((sum, each) => sum + each.calls, 0))));
}
