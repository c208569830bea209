// How far a model's newest deployment has come, with a square for each device.

import { h } from "./dom.js";
import { ago, count, inOrder, number, stateOf, sum } from "./format.js";
import { callout, card, dot, version } from "./parts.js";
import { link } from "./route.js";

const MOST_SQUARES = 2000;

/** `rows` are `{device, model}`. */
export function rolloutCard(rollout, rows) {
  const { model: name, states, waves, stopped } = rollout;
  const isIn = ({ model }) => stopped || model.wanted === rollout.version;
  const outside = rows.filter((row) => !isIn(row)).length;
  const staging = waves.length > 0 && !waves.at(-1).last && !stopped;
  const awaited = staging ? outside : 0;
  return card(
    [name, " ", rollout.version && version(rollout.version)],
    h("span.muted", `${stopped ? "stopped" : "sent"} ${ago(rollout.given_at)}`),
    headline(rollout, awaited, staging),
    progress(states, awaited),
    h("div.legend",
      inOrder(states).map(([state, size]) => key(stateOf(state).tone, labelOf(state, stopped), size)),
      outside > 0 && key("idle", "Not given this version", outside),
      !stopped && rows.some(({ device }) => device.link === "offline") && h("span.muted", dot("hollow"), "Offline")),
    waves.length > 0 && !stopped && h("ol.waves", waves.map(wave)),
    rows.length <= MOST_SQUARES && !stopped &&
      h("div.squares", { class: rows.length <= 120 && "large", "aria-hidden": "true" },
        rows.map((row) => square(row, isIn(row)))));
}

function headline({ version: digits, states, stopped }, awaited, staging) {
  const devices = count(sum(Object.values(states)) + awaited, "device");
  if (stopped) return callout("bad", h("strong", `The rollout was stopped after ${devices}. `), stopped);
  if (!digits) return h("p.headline", `Being removed from ${devices}`);
  return h("p.headline", h("strong", number(states.active ?? 0)), ` of ${devices} active`,
    staging && ", with more waves to come");
}

const labelOf = (state, stopped) => (stopped && state === "active" ? "Back on their old version" : stateOf(state).label);
const key = (tone, label, size) => h("span", dot(tone), `${label} `, h("strong", number(size)));

function progress(states, rest = 0) {
  return h("div.progress", { "aria-hidden": "true" },
    inOrder(states).map(([state, size]) => h("span", { class: stateOf(state).tone, style: `flex-grow: ${size}` })),
    rest > 0 && h("span.rest", { style: `flex-grow: ${rest}` }));
}

function wave({ number: place, last, states }) {
  return h("li",
    h("div.line", h("strong", last ? "Everyone else" : `Wave ${place}`),
      h("span.muted", `${number(states.active ?? 0)} of ${number(sum(Object.values(states)))}`)),
    progress(states));
}

/** Squares are for the mouse only. Keyboard users reach the same devices in the table. */
function square({ device, model }, isIn) {
  return h("a", {
    class: `${isIn ? stateOf(model.state).tone : "idle"} ${device.link === "offline" ? "hollow" : ""}`,
    href: link({ device: device.name }),
    tabindex: -1,
    title: `${device.name}: ${stateOf(model.state).label}, ${device.link}`,
  });
}
