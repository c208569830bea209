// Numbers and states in words.

const STATES = new Map([
  ["active", { label: "Active", tone: "good" }],
  ["shadow", { label: "Shadow", tone: "idle" }],
  ["pending", { label: "Pending", tone: "busy" }],
  ["rejected", { label: "Rejected", tone: "bad" }],
  ["rolled_back", { label: "Rolled back", tone: "warn" }],
  ["damaged", { label: "Damaged", tone: "bad" }],
  ["removed", { label: "Removed", tone: "idle" }],
]);
const SIZES = [[1e12, "TB"], [1e9, "GB"], [1e6, "MB"], [1e3, "kB"]];

/** A newer agent may report a state that is not listed. */
export const stateOf = (state) => STATES.get(state) ?? { label: state, tone: "idle" };
export const inOrder = (states) =>
  [...new Set([...STATES.keys(), ...Object.keys(states)])]
    .filter((state) => Object.hasOwn(states, state))
    .map((state) => [state, states[state]]);

export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => `${(100 * share).toFixed(2)}%`;
export const share = (value) => (value === null ? "–" : `${(100 * value).toFixed(1)}%`);
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const byName = new Intl.Collator("en", { numeric: true }).compare;
export const sum = (values) => values.reduce((total, value) => total + value, 0);

export function latency(ms) {
  if (ms === null || ms === undefined) return "–";
  return `${ms < 1000 ? Number(ms.toPrecision(3)) : number(Math.round(ms))} ms`;
}

export function size(bytes) {
  if (bytes === null) return "–";
  const [scale, unit] = SIZES.find(([scale]) => bytes >= scale) ?? [1, "B"];
  return `${Number((bytes / scale).toPrecision(3))} ${unit}`;
}

/** Returns a formatter that gives all `times` the same decimals, as `edge deploy` does. */
export function latencyColumn(times) {
  const shortest = Math.min(...times.filter(Boolean));
  const decimals = Math.max(0, Math.min(5, 2 - Math.floor(Math.log10(shortest))));
  return (ms) => `${ms.toFixed(decimals)} ms`;
}

export function median(values) {
  const sorted = values.filter((value) => typeof value === "number").sort((a, b) => a - b);
  const middle = (sorted.length - 1) / 2;
  return sorted.length ? (sorted[Math.floor(middle)] + sorted[Math.ceil(middle)]) / 2 : null;
}
