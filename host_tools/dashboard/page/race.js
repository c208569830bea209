// A device's race: every candidate with its time, and why each loser lost.

import { h } from "./dom.js";
import { latencyColumn, placement } from "./format.js";

const TONES = new Map([["selected", "good"], ["inaccurate", "bad"], ["failed", "bad"], ["demoted", "bad"]]);

export function raceChart(candidates) {
  const slowest = Math.max(...candidates.map((each) => each.p50_ms ?? 0)) || 1;
  const latency = latencyColumn(candidates.map((each) => each.p50_ms));
  return h("ol.race", candidates.map((each) =>
    h("li", { class: each.verdict === "selected" && "winner" },
      h("div", h("strong", each.variant), h("small.muted", placement(each), share(each))),
      h("div",
        each.p50_ms !== null && h("div.timed",
          h("span.bar", {
            class: each.verdict === "selected" ? "good" : "idle",
            style: `width: calc((100% - 5rem) * ${each.p50_ms / slowest})`,
          }),
          h("strong", latency(each.p50_ms))),
        h("small.muted", each.reason)),
      h("span.badge", { class: TONES.get(each.verdict) ?? "idle" }, each.verdict))));
}

function share({ provider, graph_share }) {
  return provider !== "cpu" && graph_share !== null && `, ${Math.round(100 * graph_share)}% of the graph`;
}
