// Views build fresh elements, and `patch` applies the differences to the page, so that focus, text
// selection and scrolling survive each update. Strings only ever become text nodes.

const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "polyline", "polygon"]);

/** Builds an element: `h("a.chip.on", {href}, "text", ...)`. False attributes are omitted. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag);
  const { class: more, ...attributes } = rest[0]?.constructor === Object ? rest.shift() : {};
  attributes.class = [...classes, more].filter(Boolean).join(" ") || null;
  for (const [name, value] of Object.entries(attributes)) {
    if (isShown(value)) setAttribute(element, name, String(value));
  }
  element.append(...rest.flat(Infinity).filter(isShown));
  return element;
}

export function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  }
  if (old.nodeName === "INPUT" && old.value !== fresh.value) old.value = fresh.value;
  patchChildren(old, [...fresh.childNodes]);
}

/** Each new child updates the first old one of its kind, wherever that stands. */
function patchChildren(parent, news) {
  const olds = Map.groupBy(parent.childNodes, kindOf);
  const children = news.map((node) => {
    const old = olds.get(kindOf(node))?.shift();
    if (old) patch(old, node);
    return old ?? node;
  });
  [...olds.values()].flat().forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const child of children) {
    // Moving an element takes the focus from it, so the others move around that one.
    if (child === next || child.contains(document.activeElement)) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** An element that stands for one thing among many, such as a device's row, has a `data-key`. */
function kindOf(node) {
  return `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0]}`;
}

function isShown(value) {
  return value !== null && value !== undefined && value !== false;
}

function setAttribute(element, name, value) {
  // The content security policy refuses the style attribute, but not the property.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}
