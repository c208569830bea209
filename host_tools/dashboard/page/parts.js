// Small pieces that the views share.

import { h } from "./dom.js";
import { ago, stateOf } from "./format.js";

export const card = (title, aside, ...body) =>
  h("section.card", h("header", h("h2", title), aside), body);

export const note = (...text) => h("p.note", text);
export const version = (digits) => (digits ? h("code.version", digits) : "–");
export const dot = (tone) => h("span.dot", { class: tone, "aria-hidden": "true" });
export const badge = (state) => h("span.badge", { class: stateOf(state).tone }, stateOf(state).label);
export const callout = (tone, ...text) => h("p.callout", { class: tone }, text);

/** Links of which one is current. Each is `[label, href, isCurrent]`. */
export const choices = (name, options) =>
  h("nav.choices", { "aria-label": name },
    options.map(([label, href, current]) => h("a", { href, "aria-current": current && "true" }, label)));

export function linkState({ link, last_seen }) {
  if (link === "online") return h("span.link", dot("good"), "online");
  const seen = last_seen ? `seen ${ago(last_seen)}` : "never seen";
  return h("span.link.muted", dot("hollow"), `${link}, ${seen}`);
}

export const tags = (device) =>
  Object.entries(device.tags).map(([key, value]) => h("span.tag", `${key}=${value}`));
