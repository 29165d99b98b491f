// The finished pictures, and the one that is shown large.

import { address, call, remove, send } from "./api.js";
import * as archive from "./archive.js";
import { $, html, reporting } from "./dom.js";

const list = $("gallery");
const shown = new Map(); // each thumbnail's picture, which has a path on the server or a blob in the browser
let chosen, older;

const fileName = ({ seed }) => `impasto-${seed}.png`;
const thumbnailOf = (has) => [...list.querySelectorAll("button")].find((button) => has(shown.get(button)));

export async function current() {
  const picture = shown.get(chosen);
  return new File([picture.blob ?? (await (await send(picture.path)).blob())], fileName(picture), { type: "image/png" });
}

/** The seed is read from the text, which keeps every digit. */
function described(path, parameters, prompt) {
  const value = (name) => parameters.split("\n").at(-1).match(`(?:^|, )${name}: ([^,]*)`)?.[1];
  return { path, prompt, seed: value("Seed"), caption: `Seed ${value("Seed")} · ${value("Steps")} steps · ${value("Sampler")}` };
}

/** A job that is joined again tells of its pictures again. */
export function add(path, parameters, prompt) {
  choose(thumbnailOf((each) => each.path === path) ?? thumbnail(described(path, parameters, prompt), list.firstChild));
}

function thumbnail(picture, before) {
  const src = picture.blob ? URL.createObjectURL(picture.blob) : address(picture.path);
  const image = html("img", { loading: "lazy", src, alt: picture.prompt || "No prompt" });
  const button = html("button", { title: picture.prompt, tabindex: -1, onclick: () => choose(button) }, image);
  shown.set(button, picture);
  list.insertBefore(html("li", {}, button), before);
  return button;
}

/** Adds a page of the server's pictures, before those that the browser keeps. */
async function loadOlder() {
  const { jobs, next } = await call(`impasto/v1/jobs${older ? `?before=${older}` : ""}`);
  const end = thumbnailOf((each) => each.blob)?.parentElement ?? null;
  const paths = new Set([...shown.values()].map((each) => each.path));
  for (const { pictures, parameters, prompt } of jobs) {
    const made = pictures.map((path, at) => described(path, parameters[at], prompt));
    for (const picture of made.reverse()) if (!paths.has(picture.path)) thumbnail(picture, end);
  }
  $("older").hidden = !(older = next);
  return jobs;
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
  Object.assign($("download"), { href: src, download: fileName(shown.get(button)) });
  $("status").textContent = shown.get(button).caption;
}

export function preview(src) {
  Object.assign($("picture"), { src, alt: "Preview", hidden: false });
  $("empty").hidden = $("picture-tools").hidden = true;
}

async function discard() {
  const button = chosen;
  const picture = shown.get(button);
  await (picture.blob ? archive.forget(picture) : remove(picture.path));
  const item = button.parentElement;
  const next = (item.nextSibling ?? item.previousSibling)?.firstChild ?? null;
  URL.revokeObjectURL(button.firstChild.src);
  shown.delete(button);
  item.remove();
  choose(next);
  if (!next) $("run").focus();
}

/** Returns the newest jobs. */
export async function start() {
  $("discard").addEventListener("click", () => reporting($("problem"), discard));
  $("older").addEventListener("click", () => reporting($("problem"), loadOlder));
  list.addEventListener("keydown", (event) => {
    const item = chosen.parentElement;
    const next = { ArrowLeft: item.previousSibling, ArrowRight: item.nextSibling }[event.key]?.firstChild;
    if (!next) return;
    event.preventDefault();
    choose(next);
    next.focus();
  });
  for (const picture of (await archive.all()).reverse()) thumbnail(picture, null);
  return loadOlder().finally(() => choose(chosen ?? list.querySelector("button")));
}
