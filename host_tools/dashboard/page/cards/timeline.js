// What was asked of a model, and what the devices did, newest first.

import { ago } from "../base/ages.js";
import { h } from "../base/dom.js";
import { card, deviceLinks, dot, note, prose, tags, version } from "../base/parts.js";
import { link, route } from "../base/route.js";
import { releaseOf } from "./release.js";

const FIRST_STEPS = 5;
// Each action has a label and a tone. Those that a key asked for are drawn hollow.
const ACTIONS = new Map([
  ["deploy", ["Deployment of", "hollow"]],
  ["shadow", ["Deployment of", "hollow"]],
  ["end_shadow", ["Removal of", "hollow"]],
  ["promote", ["Promotion of", "hollow"]],
  ["rollback", ["Rollback to", "hollow"]],
  ["remove", ["Removal", "hollow"]],
  ["activated", ["Switched to", "good"]],
  ["shadowed", ["Installed", "busy"]],
  ["shadow_ended", ["Removed", "idle"]],
  ["loaded", ["Loaded by hand:", "good"]],
  ["rolled_back", ["Rolled back to", "bad"]],
  ["removed", ["Removed", "idle"]],
  ["retired", ["Left the fleet", "idle"]],
  ["rejected", ["Rejected", "bad"]],
  ["demoted", ["Demoted a variant of", "warn"]],
  ["missed", ["Some changes were not heard", "warn"]],
]);

/** `rows` are the `{device, model}` on view. A change in them is likely to be a new event. */
export function timelineCard(feed, name, rows, device) {
  const model = releaseOf(name);
  const state = rows.map(({ device: { troubles }, model: each }) =>
    [each?.state, each?.version, each?.given_at, each?.variant, each?.shadow?.state, troubles.length]).join();
  const data = feed.timeline({ model, ...(device && { device }) }, state + feed.source.fault);
  const steps = data?.steps ?? [];
  const shown = route().steps ? steps : steps.slice(0, FIRST_STEPS);
  const command = `edge history ${model}${device ? ` --device ${device}` : ""}`;
  return card("Timeline", null,
    !data ? note("Loading…") : data.error ? note(data.error) : !steps.length && note("Nothing is on record yet."),
    shown.length > 0 && h("ol.timeline", shown.map((each) => step(each, device))),
    shown.length < steps.length ? h("a", { href: link({ steps: "all" }) }, "Show earlier events")
      : data?.has_more && note("For earlier events, run ", h("code", command), "."),
    data?.notes?.map((text) => note(prose(text))));
}

function step({ newest: event, earliest, devices, named }, device) {
  const [label, tone] = ACTIONS.get(event.action) ?? [event.action, "idle"];
  return h("li",
    h("div.when", ago(event.time), h("small.muted", moment(event, earliest))),
    dot(tone),
    h("div",
      h("p",
        h("strong", event.version || event.shadow ? label : label.replace(/ (of|to)$/, "")), event.shadow && " the shadow",
        event.version && [" ", version(event.version.slice(0, 8))],
        !device && [tone === "hollow" ? " for " : " on ", deviceLinks(named, devices)],
        tone === "hollow" && [event.key && h("span.muted", ", by the key ", h("code", event.key)), " ", tags(event.meta)]),
      event.reason && note(prose(event.reason), devices > 1 && ` This is the reason of ${event.device}.`)));
}

function moment({ time, exact }, earliest) {
  const format = (when) => new Date(when).toLocaleString(undefined, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });
  return exact ? format(time) : earliest ? `between ${format(earliest)} and ${format(time)}` : `${format(time)} or earlier`;
}
