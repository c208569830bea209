// What one device has found in a model's sampled calls: by its shadow, the audit and drift.

import { h } from "../base/dom.js";
import { count, latency, number, sentence, share } from "../base/format.js";
import { badge, card, metrics, note, pill, prose, version } from "../base/parts.js";

const VERDICTS = new Map([["steady", ["good", "Steady"]], ["drifted", ["warn", "Drifted"]]]);
const SIDES = new Map([["input", "Inputs"], ["output", "Answers"]]);

/** `age` is that of the model's figures, with which the findings travel. */
export function findingCards(model, detail, age) {
  const aside = (mark) => h("span.line", age && h("small.muted", age.text), mark);
  return [
    model.shadow && shadowCard(model.shadow, aside),
    h("div.row",
      detail.audit && auditCard(model.figures.findings.audit, detail.audit, aside),
      model.drift && driftCard(model.drift, aside),
      detail.against_previous && card("Against the version before", aside(), h("p", detail.against_previous))),
  ];
}

function shadowCard(shadow, aside) {
  return card(["The shadow ", version(shadow.version)], aside(badge(shadow.state)),
    h("div.stack.shadow",
      metrics([
        ["Agreement", share(shadow.agreement)],
        ["Calls", number(shadow.calls)],
        ["Faults", number(shadow.errors + shadow.crashes + shadow.hangs)],
        ["In its race", latency(shadow.selected?.p50_ms)],
        ["Replay CPU time", latency(shadow.p50_ms)],
      ]),
      shadow.classes.length > 0 && metrics(shadow.classes.map((each) =>
        [each.name, [share(each.agreement), h("small.muted", ` of ${number(each.decisions)}`)]])),
      note(`It answers no app, and ${shadow.text}`, shadow.state === "pending" && shadow.reason && ` ${shadow.reason}`)));
}

function auditCard({ reference, calls, output, loss, limit, cpu_seconds, undemoted }, words, aside) {
  // A loss over the limit demotes a variant only once it is proven not to be chance.
  const mark = undemoted ? ["bad", "Wrong answers"] : loss === null ? ["idle", "No verdict"]
    : loss > limit ? ["warn", "Over the limit so far"] : ["good", "Within the limit"];
  return card("Audit", aside(pill(...mark)),
    h("div.stack.audit",
      reference && metrics([
        [output ? `Loss of ${output}` : "Loss", [loss === null ? "–" : `${loss} of ${limit} points`, h("small.muted", ` vs ${reference}`)]],
        ["Distinct calls", number(calls)],
        ["CPU time", `${number(Math.round(cpu_seconds))} s`],
      ]),
      note(prose(words))));
}

function driftCard({ state, text, changes, calls }, aside) {
  const sides = Map.groupBy(changes, (each) => each.side);
  return card("Drift", aside(pill(...(VERDICTS.get(state) ?? ["idle", "No verdict"]))),
    h("div.stack.drift", state !== "drifted" ? h("p", prose(sentence(text))) : [
      h("dl.metrics", [...sides].map(([side, found]) =>
        h("div", h("dt", SIDES.get(side) ?? side), found.map((each) => h("dd", sentence(each.text)))))),
      note(`From the last ${count(calls, "sampled call")}, against the samples that this version was built with.`),
    ]));
}
