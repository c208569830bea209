// Small pieces that the views share.

import { ago } from "./ages.js";
import { h } from "./dom.js";
import { number, stateOf } from "./format.js";
import { link } from "./route.js";

export function card(title, aside, ...body) {
  const heading = h("h2", title);
  return h("section.card", { "data-key": heading.textContent }, h("header", heading, aside), body);
}

export const note = (...text) => h("p.note", text);
export const version = (digits) => (digits ? h("code.version", digits) : "–");
export const dot = (tone) => h("span.dot", { class: tone, "aria-hidden": "true" });
export const pill = (tone, ...label) => h("span.badge", { class: tone }, label);
export const badge = (state) => pill(stateOf(state).tone, stateOf(state).label);
export const callout = (tone, ...text) => h("p.callout", { class: tone }, text);
export const toneOf = (trouble) => (trouble.is_failure ? "bad" : "warn");

/** A message, with what it has between backticks set as code. */
export const prose = (text) => text.split(/`([^`]+)`/).map((part, place) => (place % 2 ? h("code", part) : part));

/** Named figures. Each item is `[name, value]`, or false. */
export const metrics = (items) =>
  h("dl.metrics", items.filter(Boolean).map(([name, value]) => h("div", h("dt", name), h("dd", value))));

/** Links of which one is current. Each is `[label, href, isCurrent]`. */
export const choices = (name, options) =>
  h("nav.choices", { "aria-label": name },
    options.map(([label, href, current]) => h("a", { href, "aria-current": current && "true" }, label)));

/** Links to some of `total` devices, and with `moreHref` to the rest. */
export function deviceLinks(names, total, settings, moreHref) {
  const more = `${number(total - names.length)} more`;
  return [
    names.map((name, place) => [place > 0 && ", ", h("a.word", { href: link({ ...settings, device: name }), "data-key": name }, name)]),
    total > names.length && [" and ", moreHref ? h("a.more", { href: moreHref }, more) : more],
  ];
}

/** Whether what the page says of a device holds now. The store of `local` is read directly. */
export const isFollowed = ({ name, link: state }) => state === "online" || name === "local";

export function linkState({ link: state, last_seen }) {
  if (state === "online") return h("span.link", dot("good"), "online");
  if (state === "silent") return h("span.link", dot("bad"), "not answering");
  const seen = last_seen && state !== "unknown" && [", seen ", h("span.word", ago(last_seen))];
  return h("span.link", { class: state !== "offline" && "muted" }, dot(state === "offline" ? "bad" : "hollow"), state, seen);
}

export const tags = (pairs) => Object.entries(pairs).map(([key, value]) => h("span.tag", `${key}=${value}`));
