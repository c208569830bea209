// What needs attention, with its whole reason. Devices with equal troubles share a line.

import { ago } from "../base/ages.js";
import { h } from "../base/dom.js";
import { byName, count, number } from "../base/format.js";
import { deviceLinks, pill, prose, toneOf, version } from "../base/parts.js";
import { link, route } from "../base/route.js";

const MOST_LINES = 6;
const MOST_NAMED = 4;
const PIXELS_PER_LETTER = 11;

export function attentionCard(devices) {
  const needy = devices.filter((device) => device.troubles.length).sort((a, b) => byName(a.name, b.name));
  if (!needy.length) return null;
  const cases = needy.flatMap((device) => device.troubles.map((trouble) => ({ ...trouble, device })));
  const groups = [...Map.groupBy(cases, (each) => each.group).values()]
    .sort((a, b) => a[0].rank - b[0].rank || b.length - a.length);
  const kinds = [...Map.groupBy(groups, ([first]) => first.heading).values()];
  // However many lines one kind has, every other kind still gets one.
  const wanted = [...new Set([...kinds.map(([largest]) => largest), ...groups])];
  const shown = new Set(wanted.slice(0, Math.max(kinds.length, MOST_LINES, Number(route().lines) || 0)));
  return h("section.attention.card", { class: toneOf(groups[0][0]) },
    h("header",
      h("h2", `${count(needy.length, "device")} ${needy.length > 1 ? "need" : "needs"} attention`),
      groups.length > 3 && h("div.kinds", kinds.map((kind) => kindLink(kind.flat())))),
    h("ol.alerts", groups.filter((group) => shown.has(group)).map((group) => line(group[0], who(group), remark(group)))),
    shown.size < groups.length &&
      h("a.more", { href: link({ lines: shown.size + 50 }) }, `Show more of the ${number(groups.length)} reasons`));
}

export function deviceAttention({ troubles }) {
  return troubles.length > 0 && h("section.attention.card", { class: toneOf(troubles[0]), "aria-label": "What needs attention" },
    h("ol.alerts", troubles.map((trouble) => line(trouble))));
}

function line(trouble, devices, after) {
  const { group, heading, model, version: digits, text } = trouble;
  const about = [model && h("strong", model), digits && [" ", version(digits)], model && devices && " on ", devices].filter(Boolean);
  return h("li", { "data-key": group },
    pill(toneOf(trouble), heading),
    about.length > 0 && h("p.who", about),
    h("p.why", prose(text), after && h("span.muted", ` ${after}`)));
}

function who(group) {
  const names = group.slice(0, MOST_NAMED).map(({ device }) => device.name);
  // On a phone, long names would push the next reasons off the screen.
  while (names.length > 1 && names.join().length * PIXELS_PER_LETTER > innerWidth) names.pop();
  return deviceLinks(names, group.length, group[0].model && { model: group[0].model }, inTable(group[0].group));
}

function remark([first, ...rest]) {
  if (rest.some((each) => each.text !== first.text)) return `These are the figures of ${first.device.name}.`;
  const { link: state, last_seen } = first.device;
  return !rest.length && state === "offline" && last_seen && `It was last seen ${ago(last_seen)}.`;
}

function kindLink(cases) {
  const devices = new Set(cases.map((each) => each.device)).size;
  return h("a.more.badge", { class: toneOf(cases[0]), href: inTable(cases[0].heading), "data-key": cases[0].heading },
    `${cases[0].heading} ${number(devices)}`);
}

const inTable = (trouble) => link({ trouble, show: null, q: null, rows: null });
