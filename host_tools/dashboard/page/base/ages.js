// How old things are, by the clock of the computer that runs `edge dashboard`.

const UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];

export const clock = {
  ahead: 0,
  reportSeconds: 0,
  set({ now, report_seconds }) {
    [this.ahead, this.reportSeconds] = [now - Date.now() / 1000, report_seconds];
  },
};

/** `when` is a date as text, or a number of seconds since 1970. */
export const secondsSince = (when) =>
  Date.now() / 1000 + clock.ahead - (typeof when === "number" ? when : Date.parse(when) / 1000);

export function duration(seconds, round = Math.floor) {
  const [size, unit] = UNITS.find(([size]) => seconds >= size) ?? UNITS.at(-1);
  return `${Math.max(0, round(seconds / size))} ${unit}`;
}

export const ago = (when) => `${duration(secondsSince(when))} ago`;

/** The age of a model's figures on a device. A report does not date them, so it gives only a bound. */
export function ageOf({ device, model }) {
  if (model.measured_at) return aged(secondsSince(model.measured_at), "");
  if (device.link === "online") {
    const sinceGiven = model.state === "active" && model.given_at ? secondsSince(model.given_at) : 0;
    return aged(sinceGiven > 0 ? Math.min(sinceGiven, clock.reportSeconds) : clock.reportSeconds, "up to ", Math.ceil);
  }
  const isBounded = device.last_seen && ["offline", "idle"].includes(device.link);
  return isBounded ? aged(secondsSince(device.last_seen), "over ") : { seconds: Infinity, short: "unknown", text: "of unknown age" };
}

/** `rows` are `{device, model}`, and there is at least one. */
export function oldestOf(rows) {
  const { text } = rows.map(ageOf).reduce((oldest, each) => (each.seconds > oldest.seconds ? each : oldest));
  return rows.length > 1 ? `the oldest is ${text}` : text;
}

function aged(seconds, bound, round) {
  const short = bound + duration(seconds, round);
  return { seconds, short, text: `${short} old` };
}
