// How a model's recent calls on one device compare with its samples.

import { h } from "./dom.js";
import { ago, count } from "./format.js";
import { card, note } from "./parts.js";

const VERDICTS = new Map([["steady", ["Steady", "good"]], ["drifted", ["Drifted", "warn"]]]);
const SIDES = new Map([["input", "Inputs"], ["output", "Answers"]]);

export function driftCard(row, { drift }) {
  if (!drift) return null;
  const [label, tone] = VERDICTS.get(drift.state) ?? ["No verdict", "idle"];
  const isPast = row.link !== "online" && row.last_seen && drift.state !== "no_agent";
  return card("Drift", h("span.badge", { class: tone }, label),
    h("div.stack.drift",
      drift.state === "drifted" ? changes(drift) : h("p", sentence(drift.text)),
      isPast && note(`The device is not online. This is its report as of ${ago(row.last_seen)}.`)));
}

function changes({ changes, calls }) {
  return [
    h("dl.metrics", [...SIDES].map(([side, title]) => {
      const found = changes.filter((each) => each.side === side);
      return found.length > 0 && h("div", h("dt", title), found.map((each) => h("dd", sentence(each.text))));
    })),
    note(`From the last ${count(calls, "sampled call")}, against the samples that this version was built with.`),
  ];
}

const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
