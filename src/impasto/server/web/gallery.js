// The finished pictures, and the one that is shown large.

import * as archive from "./archive.js";
import { $, html } from "./dom.js";

const list = $("gallery");
const shown = new Map(); // each thumbnail's picture
let chosen;
let lastId = 0;

export const current = () => {
  const { blob, seed } = shown.get(chosen);
  return new File([blob], `impasto-${seed}.png`, { type: "image/png" });
};

export function add(made) {
  const picture = { ...made, id: (lastId = Math.max(lastId + 1, Date.now())) };
  archive.keep(picture);
  choose(thumbnail(picture));
}

function thumbnail(picture) {
  const image = html("img", { src: URL.createObjectURL(picture.blob), alt: picture.prompt || "No prompt", loading: "lazy" });
  const button = html("button", { title: picture.prompt, tabindex: -1, onclick: () => choose(button) }, image);
  shown.set(button, picture);
  list.prepend(html("li", {}, button));
  return button;
}

/** With no argument, shows the chosen picture again, as after a preview. */
export function choose(button = chosen) {
  chosen?.setAttribute("aria-current", false);
  chosen?.setAttribute("tabindex", -1);
  chosen = button;
  $("picture").hidden = $("picture-tools").hidden = !button;
  $("empty").hidden = Boolean(button);
  $("status").textContent = "";
  if (!button) return;
  const { src, alt } = button.firstChild;
  button.setAttribute("aria-current", true);
  button.setAttribute("tabindex", 0); // one stop for the Tab key; the arrow keys move within
  Object.assign($("picture"), { src, alt });
  Object.assign($("download"), { href: src, download: current().name });
  $("status").textContent = shown.get(button).caption;
}

export function preview(src) {
  Object.assign($("picture"), { src, alt: "Preview", hidden: false });
  $("empty").hidden = $("picture-tools").hidden = true;
}

function discard() {
  const item = chosen.parentElement;
  const next = (item.nextSibling ?? item.previousSibling)?.firstChild ?? null;
  archive.forget(shown.get(chosen));
  URL.revokeObjectURL(chosen.firstChild.src);
  shown.delete(chosen);
  item.remove();
  choose(next);
  if (!next) $("run").focus();
}

export async function start() {
  $("discard").addEventListener("click", discard);
  list.addEventListener("keydown", (event) => {
    const item = chosen.parentElement;
    const next = { ArrowLeft: item.previousSibling, ArrowRight: item.nextSibling }[event.key]?.firstChild;
    if (!next) return;
    event.preventDefault();
    choose(next);
    next.focus();
  });
  choose((await archive.all()).map(thumbnail).at(-1));
}
