// How a model's shadow on one device compares with the active version.

import { h } from "./dom.js";
import { latency, number } from "./format.js";
import { badge, card, note, version } from "./parts.js";

const share = (agreement) => (agreement === null ? "–" : `${(100 * agreement).toFixed(1)}%`);
const list = (items) => h("dl.metrics", items.map(([name, value]) => h("div", h("dt", name), h("dd", value))));

export function shadowCard({ shadow }) {
  if (!shadow) return null;
  return card(["The shadow ", version(shadow.version)], badge(shadow.state),
    h("div.stack.shadow",
      list([
        ["Agreement", share(shadow.agreement)],
        ["Calls", number(shadow.calls)],
        ["Faults", number(shadow.errors + shadow.crashes + shadow.hangs)],
        ["In its race", latency(shadow.selected?.p50_ms)],
        ["Replay CPU time", latency(shadow.p50_ms)],
      ]),
      shadow.classes.length > 0 && list(shadow.classes.map((each) =>
        [each.name, [share(each.agreement), h("small.muted", ` of ${number(each.decisions)}`)]])),
      note(`It answers no app, and ${shadow.text}`)));
}
