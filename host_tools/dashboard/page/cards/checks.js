// What the whole fleet has found in a model's sampled calls: by shadows, the audit and drift.

import { oldestOf } from "../base/ages.js";
import { h } from "../base/dom.js";
import { count, inOrder, number, sentence, share, stateOf, sum } from "../base/format.js";
import { card, deviceLinks, metrics, note, version } from "../base/parts.js";

const MOST_NAMED = 3;

/** `rows` are `{device, model}`. */
export function checkCards(rows) {
  const shadowed = Map.groupBy(rows.filter(({ model }) => model.shadow), ({ model }) => model.shadow.version);
  const audited = rows.filter(({ model }) => model.audit);
  const watched = rows.filter(({ model }) => model.calls && ["steady", "drifted", "too_few_calls"].includes(model.drift));
  return h("div.row.checks",
    [...shadowed].map(shadowCard),
    audited.length > 0 && auditCard(audited),
    watched.length > 0 && driftCard(watched));
}

const age = (rows) => h("span.muted", sentence(oldestOf(rows)));
const named = (rows) => deviceLinks(rows.slice(0, MOST_NAMED).map(({ device }) => device.name), rows.length);

function shadowCard([digits, rows]) {
  const total = (value, among = rows) => sum(among.map(({ model }) => value(model.shadow)));
  const judged = rows.filter(({ model }) => model.shadow.agreement !== null && model.shadow.calls)
    .sort((a, b) => a.model.shadow.agreement - b.model.shadow.agreement);
  const agreement = judged.length ? total((each) => each.agreement * each.calls, judged) / total((each) => each.calls, judged) : null;
  const others = inOrder(Object.groupBy(rows, ({ model }) => model.shadow.state)).filter(([state]) => state !== "shadow");
  return card(["The shadow ", version(digits)], age(rows),
    metrics([["Agreement", share(agreement)], ["Calls", number(total((each) => each.calls))], ["Faults", number(total((each) => each.faults))]]),
    note(`It was given to ${count(rows.length, "device")}. `,
      judged.length > 1 && ["It agrees least on ", named(judged.slice(0, 1)), `, with ${share(judged[0].model.shadow.agreement)}. `],
      others.map(([state, some]) => [`${stateOf(state).label} on `, named(some), ". "])));
}

function auditCard(rows) {
  const used = ({ model: { audit } }) => audit.loss / audit.limit;
  const judged = rows.filter(({ model }) => model.audit.loss !== null).sort((a, b) => used(b) - used(a));
  const worst = judged[0]?.model.audit;
  return card("Audit", age(rows),
    metrics([
      ["Greatest loss", worst ? `${worst.loss} of ${worst.limit} points` : "–"],
      ["Distinct calls", number(sum(rows.map(({ model }) => model.audit.calls)))],
    ]),
    note(`A lossy variant serves on ${count(rows.length, "device")}, and has been compared on ${number(judged.length)}. `,
      judged.length > 1 && ["It loses most on ", named(judged.slice(0, 1)), "."]));
}

function driftCard(rows) {
  const { steady = [], drifted = [], too_few_calls: few = [] } = Object.groupBy(rows, ({ model }) => model.drift);
  return card("Drift", age(rows),
    metrics([["Steady", number(steady.length)], ["Drifted", number(drifted.length)], ["Too few calls", number(few.length)]]),
    note(drifted.length ? ["Recent calls differ from the samples on ", named(drifted), "."] : "Each device compares its recent calls with the samples."));
}
