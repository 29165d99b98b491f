// Making elements. Strings only ever become text nodes, so no prompt or file name can become markup.

export const $ = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") for (const pair of Object.entries(value)) node.style.setProperty(...pair);
    else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const tint = (index) => ({ "--tint": `var(--tint-${index % 6})` });

export function bytes(count) {
  const power = Math.min(3, Math.max(1, Math.floor(Math.log2(count || 1) / 10)));
  return `${+(count / 1024 ** power).toFixed(power === 3 ? 2 : 1)} ${["KiB", "MiB", "GiB"][power - 1]}`;
}

export const icon = (name) => svg("svg", {}, svg("use", { href: `#${name}` }));
export const canvas = (width, height) => Object.assign(document.createElement("canvas"), { width, height });

/** Opens the sections around an element, and moves the focus to it. */
export function reveal(element) {
  for (let at = element; (at = at.parentElement.closest("details")); ) at.open = true;
  element.focus({ preventScroll: true });
  element.scrollIntoView({ block: "nearest" });
}

/** The start button stays focusable while it is busy, so that the keyboard keeps its place. */
export function setBusy(start, stop, busy) {
  if (!busy && stop.contains(document.activeElement)) start.focus();
  start.setAttribute("aria-disabled", busy);
  stop.hidden = !busy;
}

/** A double click counts once. Its second half would hit whatever the first has put under the pointer. */
export function ignoreSecondClicks() {
  const ignore = (event) => {
    if (event.detail < 2 || !event.target.closest("button:not(.repeats), .button")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener("click", ignore, true);
}
