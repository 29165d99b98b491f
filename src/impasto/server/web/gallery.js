// The finished pictures, and the one that is shown large.

import { address, call, send } from "./api.js";
import * as archive from "./archive.js";
import { $, html } from "./dom.js";
import { inPageTerms, onClick } from "./messages.js";
import * as trash from "./trash.js";

const PASS = /^Pass \d, .*?: (?:engine (\S+) \[)?/;
const list = $("gallery");
const shown = new WeakMap(); // each thumbnail's picture, which has a path on the server or a blob in the browser
let chosen, older;

const fileName = ({ seed }) => `impasto-${seed}.png`;
const thumbnails = () => [...list.querySelectorAll("li:not([hidden]) button")];
const thumbnailOf = (has) => [...list.querySelectorAll("button")].find((button) => has(shown.get(button)));

export async function current() {
  const picture = shown.get(chosen);
  return new File([picture.blob ?? (await (await send(picture.path)).blob())], fileName(picture), { type: "image/png" });
}

/** The engine of each pass, from the notes of the job itself. The plan only foresees them. */
function enginesIn(notes) {
  const passes = notes.map((note) => note.match(PASS)).filter(Boolean);
  const names = [...new Set(passes.map(([, name]) => (name ? `engine ${name}` : "default kernels")))];
  return names.join(", then ");
}

/** The seed is read from the text, which keeps every digit. */
function described(path, parameters, { prompt, notes, width, height }) {
  const value = (name) => parameters.split("\n").at(-1).match(`(?:^|, )${name}: ([^,]*)`)?.[1];
  const seeds = [value("Seed"), value("Variation seed")].filter(Boolean);
  const facts = [`Seed ${seeds.join(", variation ")}`, `${width} × ${height}`, `${value("Steps")} steps`, enginesIn(notes)];
  return { path, prompt, parameters, notes, seed: seeds.join("-"), caption: facts.filter(Boolean).join(" · ") };
}

/** A job that is joined again tells of its pictures again. */
export function add(path, parameters, job) {
  if (trash.holds(path)) return;
  choose(thumbnailOf((each) => each.path === path) ?? thumbnail(described(path, parameters, job), list.firstChild));
  $("strip").scrollLeft = 0;
}

function thumbnail(picture, before) {
  const src = picture.blob ? URL.createObjectURL(picture.blob) : address(picture.path);
  const image = html("img", { loading: "lazy", src, alt: picture.prompt || "No prompt", draggable: "false" });
  const button = html("button", { class: "repeats", title: picture.prompt, tabindex: -1, onclick: () => choose(button) }, image);
  shown.set(button, picture);
  list.insertBefore(html("li", {}, button), before);
  return button;
}

/** Adds a page of the server's pictures, before those that the browser keeps. */
async function loadOlder() {
  const { jobs, next } = await call(`impasto/v1/jobs${older ? `?before=${older}` : ""}`);
  const end = thumbnailOf((each) => each.blob)?.parentElement ?? null;
  const paths = new Set([...list.querySelectorAll("button")].map((button) => shown.get(button).path));
  for (const job of jobs) {
    const made = job.pictures.map((path, at) => described(path, job.parameters[at], job));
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
  $("picture").hidden = $("caption").hidden = !button;
  $("caption").classList.remove("previewing");
  $("empty").hidden = Boolean(button);
  if (!button) return;
  const { src, alt } = button.firstChild;
  button.setAttribute("aria-current", true);
  button.setAttribute("tabindex", 0); // one stop for the Tab key; the arrow keys move within
  Object.assign($("picture"), { src, alt });
  Object.assign($("download"), { href: src, download: fileName(shown.get(button)) });
  $("facts").textContent = shown.get(button).caption;
  const { length } = shown.get(button).notes?.filter((note) => !PASS.test(note)) ?? [];
  Object.assign($("show-notes"), { hidden: !length, textContent: length > 1 ? `${length} notes` : "1 note" });
}

export function preview(src) {
  Object.assign($("picture"), { src, alt: "Preview", hidden: false });
  $("empty").hidden = true;
  $("caption").classList.add("previewing");
}

const beside = (step) => thumbnails()[thumbnails().indexOf(chosen) + step];

function discard() {
  const [button, next] = [chosen, beside(1) ?? beside(-1) ?? null];
  button.parentElement.hidden = true;
  trash.put(shown.get(button), () => {
    button.parentElement.hidden = false;
    choose(button);
  });
  choose(next);
  if (!next) $("run").focus();
}

function showRecord() {
  const { parameters, prompt, notes = [] } = shown.get(chosen);
  $("record-text").textContent = parameters ?? prompt;
  $("record-notes").replaceChildren(...notes.map((note) => html("li", {}, inPageTerms(note.split("\nTo tune")[0]))));
  $("record").showModal();
}

/** Returns the newest jobs. */
export async function start() {
  onClick("discard", discard);
  onClick("older", loadOlder);
  for (const id of ["show-record", "show-notes"]) onClick(id, showRecord);
  list.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || !beside(step)) return;
    event.preventDefault();
    choose(beside(step));
    chosen.focus();
  });
  await trash.start();
  for (const picture of (await archive.all()).reverse()) thumbnail(picture, null);
  return loadOlder().finally(() => choose(chosen ?? thumbnails()[0]));
}
