// Live latency over time, and across versions.

import { ago } from "../base/ages.js";
import { h } from "../base/dom.js";
import { count, latency, median, percent } from "../base/format.js";
import { card, choices, dot, note, version } from "../base/parts.js";
import { link, route } from "../base/route.js";

const RANGES = [["1 h", "1"], ["24 h", "24"], ["7 d", "168"], ["90 d", "2160"]];
const USUAL_HOURS = "168";
const COLOURS = 6;

export function latencyCards(feed, model, device) {
  const hours = RANGES.some(([, each]) => each === route().hours) ? route().hours : USUAL_HOURS;
  const data = feed.latency({ model, hours, ...(device && { device }) });
  const ranges = choices("Time range",
    RANGES.map(([label, each]) => [label, link({ hours: each }), each === hours]));
  const lacking = !data ? "Loading…" : data.error;
  const colourOf = palette(data?.versions ?? []);
  return h("div.pair",
    card("Latency of real calls", ranges, lacking ? blank(lacking) : overTime(data.steps, colourOf, device)),
    card("Across versions", null, lacking ? blank(lacking) : acrossVersions(data.versions, colourOf, device)));
}

/** The newest version has the first colour. */
function palette(versions) {
  const order = versions.map((each) => each.version).reverse();
  return (digits) => (order.includes(digits) ? `series-${order.indexOf(digits) % COLOURS}` : "idle");
}

const blank = (...text) => h("div.blank", note(text));

function overTime(steps, colourOf, device) {
  if (!steps.length) {
    return blank("No metrics in this range. They come once an app calls the model while an agent runs.");
  }
  const times = steps.map((step) => step.at);
  const margin = Math.max(0.02 * (Math.max(...times) - Math.min(...times)), 30);
  const [start, end] = [Math.min(...times) - margin, Math.max(...times) + margin];
  const ticks = niceTicks(Math.max(...steps.map((step) => step.p95_ms ?? step.p50_ms)));
  const x = (at) => (at - start) / (end - start);
  const y = (ms) => 1 - ms / ticks.at(-1);
  const points = (line, ms) => line.map((step) => `${x(step.at)},${y(ms(step))}`).join(" ");
  const versions = [...new Set(steps.map((step) => step.version))];
  const lines = versions.flatMap((digits) => stretches(steps.filter((step) => step.version === digits), end - start));
  const last = steps.at(-1);
  return [
    h("div.plot", { role: "img", "aria-label": `Latency over time. The last median is ${latency(last.p50_ms)}.` },
      ticks.map((ms) => h("div.rule", { style: `top: ${percent(y(ms))}` }, h("span", latency(ms)))),
      h("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" },
        lines.map((line) => {
          const middle = points(line, (step) => step.p50_ms);
          const tail = points(line.toReversed(), (step) => step.p95_ms ?? step.p50_ms);
          const colour = colourOf(line[0].version);
          return [h("polygon", { class: colour, points: `${middle} ${tail}` }), h("polyline", { class: colour, points: middle })];
        })),
      lines.flatMap((line) => line.map((step) =>
        h("span.point", {
          class: `${colourOf(step.version)} ${line.length > 20 ? "faint" : ""}`,
          style: `left: ${percent(x(step.at))}; top: ${percent(y(step.p50_ms))}`,
          title: describe(step, device),
        })))),
    h("div.times", [0, 0.5, 1].map((share) => h("span", moment(start + share * (end - start), end - start)))),
    h("div.legend",
      versions.map((digits) => h("span", dot(colourOf(digits)), version(digits))),
      h("span.muted", device ? "Median" : "The median device's p50", `, shaded up to p95. The last point arrived ${ago(Math.max(...times))}.`)),
  ];
}

/** Splits the steps into lines at unusually long gaps, as when a version comes back. */
function stretches(steps, span) {
  const inTime = steps.toSorted((a, b) => a.at - b.at);
  const gaps = inTime.map((step, place) => step.at - (inTime[place - 1] ?? step).at);
  const longest = Math.max(3 * median(gaps.slice(1)), span / 10);
  const lines = [];
  inTime.forEach((step, place) => (place && gaps[place] <= longest ? lines.at(-1).push(step) : lines.push([step])));
  return lines;
}

function acrossVersions(versions, colourOf, device) {
  if (!versions.length) return blank("Each version that apps have called gets a bar here.");
  const most = Math.max(...versions.map((each) => each.high_ms)) || 1;
  return [
    h("ol.versions", versions.toReversed().map((each) =>
      h("li",
        h("div.line", version(each.version), change(each.ratio), h("strong", latency(each.p50_ms))),
        h("div.track",
          h("span.bar", { class: colourOf(each.version), style: `width: ${percent(each.p50_ms / most)}` }),
          each.devices > 1 && h("span.spread", {
            style: `left: ${percent(each.low_ms / most)}; width: ${percent((each.high_ms - each.low_ms) / most)}`,
          })),
        each.devices > 1 && h("small.muted", `Most of ${count(each.devices, "device")}: ${latency(each.low_ms)} to ${latency(each.high_ms)}`),
        h("small.muted", `Last heard ${ago(each.at)}`, !device && each.devices === 1 && ", on 1 device")))),
    versions.length > 1 && note(`A change is against the version below${device ? "" : ", on devices that ran both"}.`),
  ];
}

function change(ratio) {
  if (ratio === null) return null;
  // Devices count latency in steps of 4%.
  if (Math.abs(ratio - 1) < 0.05) return h("span.change.muted", "level");
  const size = `${Math.round(100 * Math.abs(ratio - 1))}%`;
  return ratio < 1 ? h("span.change.good", `−${size}`) : h("span.change.bad", `+${size}`);
}

function niceTicks(most) {
  const rough = (most || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 2.5, 5, 10].find((factor) => factor * power >= rough);
  return Array.from({ length: Math.ceil((most || 1) / step) + 1 }, (_, place) => place * step);
}

function moment(seconds, span) {
  const day = span > 43200 && { month: "short", day: "numeric" };
  const time = span < 4 * 86400 && { hour: "2-digit", minute: "2-digit", ...(span < 600 && { second: "2-digit" }) };
  return new Date(1000 * seconds).toLocaleString(undefined, { ...day, ...time });
}

function describe(step, device) {
  const among = device ? "" : ` on ${count(step.devices, "device")}`;
  const when = new Date(1000 * step.at).toLocaleString();
  return `${step.version}${among}\n${when}\np50 ${latency(step.p50_ms)}, p95 ${latency(step.p95_ms)}`;
}
