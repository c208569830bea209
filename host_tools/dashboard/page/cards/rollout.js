// How far a model's newest deployment has come, with a square for each device.

import { ago } from "../base/ages.js";
import { h } from "../base/dom.js";
import { count, inOrder, number, stateOf, sum } from "../base/format.js";
import { card, dot, toneOf, version } from "../base/parts.js";
import { link } from "../base/route.js";

const MOST_SQUARES = 2000;

/** `rows` are `{device, model}`. */
export function rolloutCard(rollout, rows) {
  const { model: name, states, waves, stopped } = rollout;
  const isIn = ({ model }) => stopped || model.given_version === rollout.version;
  const outside = rows.filter((row) => !isIn(row)).length;
  const troubled = rows.filter(({ device }) => device.troubles.length).length;
  const staging = waves.length > 0 && !waves.at(-1).last && !stopped;
  const awaited = staging ? outside : 0;
  return card(
    [name, " ", rollout.version && version(rollout.version)],
    h("span.muted", `${stopped ? "stopped" : "sent"} ${ago(rollout.given_at / 1000)}`),
    headline(rollout, awaited, staging),
    progress(states, awaited),
    h("div.legend",
      inOrder(states).map(([state, size]) => key(stateOf(state).tone, labelOf(state, stopped), size)),
      outside > 0 && key("idle", "Not given this version", outside),
      !stopped && troubled > 0 && h("span.muted", dot("hollow"), `An outline marks the ${troubled > 1 ? `${number(troubled)} that need` : "one that needs"} attention`)),
    waves.length > 0 && !stopped && h("ol.waves", waves.map(wave)),
    rows.length <= MOST_SQUARES && !stopped &&
      h("div.squares", { class: rows.length <= 120 && "large", "aria-hidden": "true" },
        rows.map((row) => square(row, isIn(row)))));
}

function headline({ version: digits, states, stopped }, awaited, staging) {
  const devices = count(sum(Object.values(states)) + awaited, "device");
  if (stopped) return h("p.headline", h("strong", "Stopped"), ` after ${devices}. `, stopped);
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
    class: device.troubles.length ? `hollow ${toneOf(device.troubles[0])}` : isIn ? stateOf(model.state).tone : "idle",
    href: link({ device: device.name }),
    tabindex: -1,
    title: `${device.name}: ${[...new Set([stateOf(model.state).label, ...device.troubles.map((each) => each.heading)])].join(", ")}`,
  });
}
