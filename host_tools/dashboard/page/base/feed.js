// Asks the server for what has changed, once a second while the tab can be seen.

import { clock } from "./ages.js";

const POLL_MS = 1000;
const LATENCY_MS = 5000;
const TIMELINE_MS = 60000;
const TIMEOUT_MS = 8000;
const SLOW_TIMEOUT_MS = 90000;

export class Feed {
  source = null;
  devices = new Map();
  rollouts = [];
  /** When the server last answered, if it has since stopped. */
  lostAt = null;
  #revision = "";
  #heardAt = Date.now();
  #answers = new Map();
  #wanted = new Set();

  constructor(onChange) {
    this.onChange = onChange;
  }

  async run() {
    for (;;) {
      // A view that fails to draw must not end the polling, or the page would freeze unnoticed.
      if (!document.hidden) await this.#poll().catch(reportError);
      await new Promise((wake) => setTimeout(wake, POLL_MS));
    }
  }

  /** These return the last answer, with `error` if asking again has failed, and keep it fresh. */
  device = (name) => this.#use("device", { name }, POLL_MS);
  latency = (query) => this.#use("latency", query, LATENCY_MS);
  /** The hub may be asked for this, so it is read again early only if `state` has changed. */
  timeline = (query, state) => this.#use("timeline", query, TIMELINE_MS, state);

  async #poll() {
    try {
      const changes = await get(`api/fleet?since=${this.#revision}`, TIMEOUT_MS);
      clock.set(changes);
      if (changes.whole) this.devices.clear();
      for (const device of changes.devices) this.devices.set(device.name, device);
      ({ source: this.source, rollouts: this.rollouts, revision: this.#revision } = changes);
      [this.#heardAt, this.lostAt] = [Date.now(), null];
    } catch {
      this.lostAt = this.#heardAt;
    }
    this.#wanted.clear();
    this.onChange();
    for (const path of this.#answers.keys()) {
      if (!this.#wanted.has(path)) this.#answers.delete(path);
    }
  }

  #use(kind, query, freshMs, state) {
    const path = `api/${kind}?${new URLSearchParams(query)}`;
    const answer = this.#answers.get(path) ?? { askedAt: 0 };
    this.#answers.set(path, answer);
    this.#wanted.add(path);
    const isDue = Date.now() - answer.askedAt >= (state === answer.state && !answer.data?.error ? freshMs : 3 * POLL_MS);
    if (isDue && !answer.asking && !this.lostAt) this.#ask(path, Object.assign(answer, { state }));
    return answer.data;
  }

  async #ask(path, answer) {
    answer.asking = true;
    try {
      answer.data = await get(path, SLOW_TIMEOUT_MS);
    } catch (error) {
      answer.data = { ...answer.data, error: error.message };
    }
    [answer.asking, answer.askedAt] = [false, Date.now()];
    this.onChange();
  }
}

async function get(path, timeoutMs) {
  const response = await fetch(path, { signal: AbortSignal.timeout(timeoutMs) });
  const data = await response.json();
  if (!response.ok) throw new Error(data.error);
  return data;
}
