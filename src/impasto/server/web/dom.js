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

/** A button opens a hidden file input, and `take` gets the file. */
export function picker(button, input, take) {
  button.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    const [file] = input.files;
    input.value = "";
    if (file) take(file);
  });
}

/** The start button stays focusable while it is busy, so that the keyboard keeps its place. */
export function setBusy(start, stop, busy) {
  if (!busy && document.activeElement === stop) start.focus();
  start.setAttribute("aria-disabled", busy);
  stop.hidden = !busy;
}

/** Runs `work`, and shows in `place` why it failed. */
export async function reporting(place, work) {
  place.textContent = "";
  try {
    await work();
  } catch (error) {
    place.textContent = error.message;
    place.scrollIntoView({ block: "nearest" });
  }
}
