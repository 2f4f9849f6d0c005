// Building elements, and updating the page in place, which keeps focus, selections and scrolling.
//
// A child is a node, a string or an array of children. A falsy child is left out, so
// `condition && html(...)` is an optional child. An element's id, or else its `data-key`, says
// which element of the previous drawing it continues.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const HANDLERS = ["onclick", "onchange", "onsubmit", "onpointermove", "onpointerleave"];

export function byId(id) {
  return document.getElementById(id);
}

/** Create an element from a selector such as "p#note.muted", optional attributes, and children. */
export function html(selector, ...children) {
  const [tagAndId, ...classes] = selector.split(".").filter(Boolean);
  const [tag, id] = tagAndId.split("#");
  const element = document.createElement(tag);
  if (id) element.id = id;
  if (classes.length > 0) element.className = classes.join(" ");
  return fill(element, children);
}

export function svg(tag, ...children) {
  return fill(document.createElementNS(SVG_NAMESPACE, tag), children);
}

function fill(element, children) {
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) {
      element[name] = value;
    } else if (name === "style") {
      Object.assign(element.style, value); // The content security policy forbids the attribute.
    } else if (value !== false) {
      element.setAttribute(name, value);
    }
  }
  element.append(...flatten(children));
  return element;
}

function flatten(children) {
  return children.flat(Infinity).filter(Boolean);
}

/** Give `parent` these children, changing as little as possible. */
export function show(parent, ...children) {
  const holder = document.createDocumentFragment();
  holder.append(...flatten(children));
  updateChildren(parent, [...holder.childNodes]);
}

function keyOf(node) {
  return `${node.nodeName} ${node.id || node.dataset?.key || ""}`;
}

function updateChildren(parent, wanted) {
  const unused = Map.groupBy([...parent.childNodes], keyOf);
  const matches = wanted.map((node) => unused.get(keyOf(node))?.shift());
  for (const node of [...unused.values()].flat()) node.remove();

  let next = parent.firstChild;
  for (const [index, node] of wanted.entries()) {
    const existing = matches[index];
    if (existing) updateNode(existing, node);
    if (existing && existing === next) {
      next = next.nextSibling;
    } else {
      insertKeepingFocus(parent, existing ?? node, next);
    }
  }
}

function insertKeepingFocus(parent, node, next) {
  const focused = document.activeElement;
  parent.insertBefore(node, next);
  if (node.contains(focused)) focused.focus({ preventScroll: true });
}

function updateNode(existing, wanted) {
  if (existing.nodeType === Node.TEXT_NODE) {
    if (existing.data !== wanted.data) existing.data = wanted.data;
    return;
  }
  for (const name of existing.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && name !== "open") existing.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (name === "style") {
      existing.style.cssText = wanted.style.cssText;
    } else if (existing.getAttribute(name) !== value) {
      existing.setAttribute(name, value);
    }
  }
  for (const name of HANDLERS) existing[name] = wanted[name];
  updateChildren(existing, [...wanted.childNodes]);
}

/** The keys of the <details> elements that are open inside the element with this id. */
export function openKeys(id) {
  const open = byId(id)?.querySelectorAll("details[open]") ?? [];
  return new Set([...open].map((details) => details.dataset.key));
}

/** Run `update`, and scroll so that what the user is reading does not move on the screen. */
export function keepPlace(update) {
  const selectors = ["#page details[open]", "#page :focus"];
  if (window.scrollY > 0) selectors.push("#page > *");
  const anchor = selectors.flatMap((one) => [...document.querySelectorAll(one)]).find(isOnScreen);
  const top = anchor?.getBoundingClientRect().top;
  update();
  if (anchor?.isConnected) window.scrollBy(0, anchor.getBoundingClientRect().top - top);
}

function isOnScreen(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > 0 && top < window.innerHeight;
}
