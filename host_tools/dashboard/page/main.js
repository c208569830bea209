// Chooses the view, keeps it fresh, and handles the keyboard.

import { deviceView } from "./device.js";
import { h, patch } from "./dom.js";
import { Feed } from "./feed.js";
import { overview } from "./overview.js";
import { callout, dot, note } from "./parts.js";
import { link, route } from "./route.js";

const feed = new Feed(render);
const page = document.getElementById("page");

function render() {
  const lone = feed.devices.size === 1 && feed.devices.keys().next().value;
  const device = route().device ?? lone;
  const view = !feed.source ? h("main") : device ? deviceView(feed, device) : feed.devices.size ? overview(feed) : emptyFleet();
  patch(page, h("div", { id: "page", class: feed.lostAt && "stale" }, topBar(), h("div.notices", { role: "status" }, notice()), view));
  document.title = `${device || "Fleet"} · edgeship`;
}

function topBar() {
  const { fleet, broker, fault } = feed.source ?? {};
  const [tone, state] = feed.lostAt ? ["bad", "Disconnected"] : fault ? ["warn", "Out of date"] : feed.source ? ["good", "Live"] : ["idle", "Connecting"];
  return h("header.top",
    h("a.brand", { href: "#" }, h("img", { src: "logo.svg", alt: "" }), "edgeship"),
    h("span.where.muted", fleet && h("span", `fleet ${fleet}`), broker && h("span", broker)),
    h("span.connection", dot(tone), state));
}

function notice() {
  if (feed.lostAt) {
    const since = new Date(feed.lostAt).toLocaleTimeString();
    return callout("bad", h("strong", "The connection is lost. "), `This is the fleet as of ${since}. Is `,
      h("code", "edge dashboard"), " still running? The page keeps trying.");
  }
  return feed.source?.fault && callout("warn", h("strong", "The fleet cannot be followed, "),
    `so this is what was last recorded. Trying again after: ${feed.source.fault}`);
}

function emptyFleet() {
  const steps = [
    ["Try a model on this computer", "edge deploy MODEL.onnx --samples SAMPLES.npz"],
    ["Enrol a Raspberry Pi, Jetson or Coral", "edge device add cam-1 --ssh pi@cam-1.local"],
    ["Or follow a fleet that is run elsewhere", "EDGE_KEY_FILE=watch.key edge dashboard"],
  ];
  return h("main.empty-fleet",
    h("h1", "No devices yet"),
    note("Run one of these. Devices appear here as soon as they are enrolled."),
    steps.map(([title, command]) => h("section.card", h("h2", title), h("pre", command))),
    note("Reading ", h("code", feed.source.home), ". Set ", h("code", "EDGE_HOME"), " to read another folder."));
}

function moveAmongDevices(event) {
  const stops = [...document.querySelectorAll("#search, a.device")];
  const place = stops.indexOf(document.activeElement);
  if (place < 0) return;
  event.preventDefault();
  stops[place + (event.key === "ArrowDown" ? 1 : -1)]?.focus();
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const search = document.getElementById("search");
  if (event.key === "/" && search && event.target !== search) {
    event.preventDefault();
    search.select();
  } else if (event.key === "Enter" && event.target === search) {
    document.querySelector("a.device")?.click();
  } else if (event.key === "Escape" && route().device) {
    location.hash = link({ device: null });
  } else if (event.key === "ArrowDown" || event.key === "ArrowUp") {
    moveAmongDevices(event);
  }
});

addEventListener("input", (event) => {
  history.replaceState(null, "", link({ q: event.target.value, rows: null }));
  render();
});

addEventListener("click", (event) => {
  if (event.target.closest("a.tile")) document.querySelector(".tools").scrollIntoView({ block: "start" });
});

let shown = route().device;
addEventListener("hashchange", () => {
  const left = shown;
  shown = route().device;
  render();
  if (shown === left) return;
  // On returning from a device, focus its row, so that the keyboard continues from there.
  const row = [...document.querySelectorAll("a.device")].find((each) => each.textContent === left);
  if (!row) scrollTo(0, 0);
  (row ?? document.querySelector("h1"))?.focus();
});

render();
feed.run();
