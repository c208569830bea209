// Says how far the page can be trusted: what it has lost touch with, and why figures may not come.

import { clock, duration, secondsSince } from "../base/ages.js";
import { h } from "../base/dom.js";
import { callout, dot, note, prose } from "../base/parts.js";

const STALLED_SECONDS = 20;

/** Why the page is out of date, as a title and a reason. Nothing if it is current. */
export function lapse({ lostAt, source }) {
  if (lostAt) {
    const since = new Date(lostAt).toLocaleTimeString();
    return ["The connection is lost.", `This is the fleet as of ${since}. Is \`edge dashboard\` still running? The page keeps trying.`];
  }
  if (source?.fault) return ["The fleet cannot be followed.", `${source.fault} The page shows what was last recorded, and keeps trying.`];
  const stalled = source?.checked_at ? secondsSince(source.checked_at) : 0;
  return stalled > STALLED_SECONDS && ["The page is behind.", `\`edge dashboard\` has been busy for ${duration(stalled)}.`];
}

export function connection(feed) {
  const { source, lostAt } = feed;
  const [tone, state] = lostAt ? ["bad", "Disconnected"]
    : lapse(feed) ? ["bad", "Out of date"]
    : source?.hub_fault ? ["warn", "No hub"]
    : source?.confirmed ? ["good", "Connected"]
    : source && !source.broker && (source.checked_at || !source.fleet) ? ["hollow", "This computer only"]
    : ["idle", "Connecting"];
  return h("span.connection", dot(tone), state);
}

export function notices(feed) {
  const hub = feed.source?.hub_fault;
  const [title, why] = lapse(feed) || [];
  return h("div.notices", { role: "status" },
    title && callout("bad", h("strong", title), " ", prose(why)),
    hub && !feed.lostAt && callout("warn", prose(hub)));
}

/** Why the figures of some of `devices` are not refreshed, if so. */
export function figureNotes({ source }, devices) {
  const idle = devices.filter((device) => device.link === "idle");
  const every = duration(clock.reportSeconds);
  return [
    idle.some((device) => device.name === "local") &&
      "No agent runs on local, so its calls are not counted as they happen. To see them here, keep one running with `edge-agent run`.",
    idle.some((device) => device.name !== "local") &&
      "A device behind an ssh tunnel is heard only while a command runs. To refresh its figures, run `edge status`.",
    !source.can_ask && devices.some((device) => device.link === "online") &&
      `Without a deploy key, this page cannot ask devices. It hears their answers to other commands, and their reports every ${every}.`,
  ].filter(Boolean).map((text) => note(prose(text)));
}
