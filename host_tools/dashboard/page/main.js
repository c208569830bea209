// Chooses the view, keeps it fresh, and handles the keyboard.

import { h, patch } from "./base/dom.js";
import { Feed } from "./base/feed.js";
import { count } from "./base/format.js";
import { callout, note, prose } from "./base/parts.js";
import { link, route } from "./base/route.js";
import { deviceNamed } from "./cards/table.js";
import { deviceView } from "./views/device.js";
import { overview } from "./views/overview.js";
import { connection, lapse, notices } from "./views/source.js";

const feed = new Feed(render);
const page = document.getElementById("page");

function render() {
  const lone = feed.devices.size === 1 && feed.devices.keys().next().value;
  const device = route().device ?? lone;
  const needy = [...feed.devices.values()].filter((each) => each.troubles.length);
  const others = device ? needy.filter((each) => each.name !== device).length : 0;
  patch(page, h("div", { id: "page", class: lapse(feed) && "stale" }, topBar(others), notices(feed), view(device)));
  const alarm = lapse(feed) || feed.source?.hub_fault ? "(!) " : needy.length ? `(${needy.length}) ` : "";
  document.title = `${alarm}${device || "Fleet"} · edgeship`;
}

function view(device) {
  // Until the fleet has been read once, having no devices means nothing.
  const isRead = feed.source && (feed.source.checked_at || !feed.source.fleet || feed.devices.size);
  if (!isRead) return h("main");
  try {
    return device ? deviceView(feed, device) : feed.devices.size ? overview(feed) : emptyFleet();
  } catch (error) {
    // Otherwise the last drawing would stay, and look current.
    reportError(error);
    return h("main", callout("bad", prose(`This view cannot be drawn: ${error}. Reload the page, or run \`edge status\`.`)));
  }
}

/** `others` is the number of devices in trouble that this view does not show. */
function topBar(others) {
  const { fleet, broker } = feed.source ?? {};
  return h("header.top",
    h("a.brand", { href: "#" }, h("img", { src: "logo.svg", alt: "" }), "edgeship"),
    h("span.where.muted", fleet && h("span", `fleet ${fleet}`), broker && h("span", broker)),
    others > 0 && h("a.others.badge.warn", { href: link({ device: null }) }, `${count(others, "other")} in trouble`),
    connection(feed));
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
    const device = deviceNamed([...feed.devices.keys()], search.value) ?? document.querySelector("a.device")?.textContent;
    if (device) location.hash = link({ device });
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
  if (event.target.closest("a.tile, .who a.more, .kinds a")) document.querySelector(".tools").scrollIntoView({ block: "start" });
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
