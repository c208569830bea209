// A device's race: every candidate with its time, and why each loser lost.

import { h } from "../base/dom.js";
import { count, latencyColumn } from "../base/format.js";
import { pill } from "../base/parts.js";

const TONES = new Map([["selected", "good"], ["inaccurate", "bad"], ["failed", "bad"], ["demoted", "bad"]]);

export function raceChart(lanes) {
  const times = lanes.map(({ candidate }) => candidate.p50_ms);
  const slowest = Math.max(...times) || 1;
  const latency = latencyColumn(times);
  return h("ol.race", lanes.map(({ candidate: each, place }) =>
    h("li", { class: each.verdict === "selected" && "winner" },
      h("div", h("strong", each.variant),
        h("small.muted", place, each.provider === "cpu" && each.p50_ms && each.threads ? `, ${count(each.threads, "thread")}` : null)),
      h("div",
        each.p50_ms !== null && h("div.timed",
          h("span.bar", {
            class: each.verdict === "selected" ? "good" : "idle",
            style: `width: calc((100% - 6rem) * ${each.p50_ms / slowest})`,
          }),
          h("strong", latency(each.p50_ms))),
        h("small.muted", each.reason)),
      // "slower" is also the verdict on one that lost a tie, whose time may be the shorter.
      pill(TONES.get(each.verdict) ?? "idle", each.verdict === "slower" ? "passed" : each.verdict))));
}
