// ControlNets and references: each is a picture that steers a job, with its own settings and a switch.
// A model that edits reads references by itself, and a UNet through an IP-Adapter.

import * as archive from "./archive.js";
import { $, html, icon, reveal } from "./dom.js";
import { defaultOf, isInUse, put, valueOf } from "./fields.js";
import { notify, onClick, reporting, showError, Unready } from "./messages.js";
import { pick } from "./picker.js";
import { chooseFile, read } from "./pictures.js";
import { announce, fields, infoOn, onChange, usual } from "./settings.js";

const KINDS = ["controls", "references"];
const MODES = { balanced: "Balanced", prompt: "The prompt", controlnet: "The ControlNet" };
const MODULES = { none: "As it is", canny: "Canny edges" };
const kept = new WeakMap(); // each row's model and picture

const rows = (kind) => [...$(kind).children];
const switchOf = (row) => row.querySelector("[data-key=on]");
const active = (kind) => (isInUse($(kind)) ? rows(kind).filter((row) => !row.hidden && switchOf(row).checked) : []);
const settingsOf = (row) => Object.fromEntries([...row.querySelectorAll("[data-key]")].map((each) => [each.dataset.key, valueOf(each)]));
const unitOf = (row) => ({ ...kept.get(row), ...settingsOf(row) });
const titleOf = ({ model, picture }) => model ?? picture?.name ?? "Reference";

const number = (label, key, value, max, step = "any") =>
  html("label", {}, label, html("input", { type: "number", "data-key": key, min: 0, max, step, value, required: true }));
const choice = (label, key, choices) =>
  html("label", {}, label, html("select", { "data-key": key }, Object.entries(choices).map(([value, text]) => html("option", { value }, text))));
const more = (...labels) => html("details", {}, html("summary", { class: "quiet" }, "More"), html("div", { class: "row" }, labels));
const range = () => [number("Start", "start", 0, 1), number("End", "end", 1, 1)];

function controlFields() {
  const types = { "": "The file's", ...Object.fromEntries(usual.control_types.map((name) => [name, name])) };
  const thresholds = [number("Low threshold", "low", 100, 9999, 1), number("High threshold", "high", 200, 9999, 1)];
  for (const label of thresholds) label.className = "canny";
  return [
    html("div", { class: "row" }, choice("Picture", "module", MODULES), number("Weight", "weight", 1, 10)),
    more(...range(), choice("Favour", "mode", MODES), choice("Type", "type", types), ...thresholds),
  ];
}

const adapterFields = () => html("div", { class: "row three" }, number("Weight", "weight", 1, 10), range());

function add(kind, { model, picture, ...settings }, before = null) {
  const tile = html("button", { type: "button", class: "tile", onclick: () => reporting(async () => change(row, await chooseFile())) });
  const onclick = () => {
    const [unit, next] = [unitOf(row), row.nextSibling];
    row.remove();
    $(kind).nextElementSibling.firstChild.focus();
    notify(`${titleOf(unit)} is removed.`, { Undo: () => (add(kind, unit, next?.isConnected ? next : null), changed()) });
    changed();
  };
  const title = html(
    "div",
    { class: "title" },
    html("label", { class: "check" }, html("input", { type: "checkbox", "data-key": "on", checked: true }), html("span")),
    html("button", { type: "button", class: "icon", onclick }, icon("cross")),
  );
  const own = html("div", { class: "group own" }, kind === "controls" ? controlFields() : model ? adapterFields() : []);
  const row = html("li", { onchange: changed }, tile, html("div", { class: "group" }, title, own));
  $(kind).insertBefore(row, before);
  fill(row, settings);
  dress(row, { model, picture });
  return row;
}

function fill(row, settings) {
  for (const field of row.querySelectorAll("[data-key]")) put(field, settings[field.dataset.key] ?? defaultOf(field));
}

function dress(row, unit) {
  const [tile, name] = [row.firstChild, titleOf(unit)];
  kept.set(row, unit);
  URL.revokeObjectURL(tile.firstChild?.src);
  tile.replaceChildren(unit.picture ? html("img", { src: URL.createObjectURL(unit.picture.preview), alt: "" }) : "Choose picture");
  tile.setAttribute("aria-label", `Choose the picture of ${name}`);
  Object.assign(row.querySelector(".title span"), { textContent: name, title: name });
  row.querySelector(".title button").setAttribute("aria-label", `Remove ${name}`);
}

async function change(row, file) {
  dress(row, { ...kept.get(row), picture: await read(file) });
  changed();
}

function changed() {
  announce();
  Promise.all(KINDS.map((kind) => archive.remember(kind, rows(kind).map(unitOf)))).catch(showError);
}

function show() {
  $("controls-section").hidden = !usual.controls;
  $("references-section").hidden = $("refer-to").hidden = !usual.references && !usual.ip_adapters;
  for (const row of rows("references")) row.hidden = !(kept.get(row).model ? usual.ip_adapters : usual.references);
  for (const kind of KINDS) {
    $(`${kind}-state`).textContent = active(kind).map((row) => titleOf(kept.get(row))).join(", ");
    for (const row of rows(kind)) {
      const { on, module } = settingsOf(row);
      row.classList.toggle("off", !on);
      row.querySelector(".own").hidden = !on;
      for (const label of row.querySelectorAll(".canny")) label.hidden = module !== "canny";
    }
  }
}

/** A picture that comes by itself goes to a unit that waits for one, or else to a new one. */
async function take(kind, file, makeUnit) {
  const picture = file && (await read(file));
  const waiting = picture && active(kind).find((row) => !kept.get(row).picture);
  const unit = waiting ? kept.get(waiting) : await makeUnit();
  if (!unit) return;
  const row = waiting || add(kind, unit);
  dress(row, { model: unit.model, picture });
  changed();
  reveal(row.firstChild);
}

async function pickUnit(title, list, folder) {
  const model = await pick(title, (await infoOn(usual.name, usual.variant ?? "")).model[list], folder);
  return model && { model };
}

export const addControl = (file) => take("controls", file, () => pickUnit("Add a ControlNet", "controls", "ControlNet"));
export const addReference = (file) =>
  take("references", file, () => (usual.references ? {} : pickUnit("Choose an IP-Adapter", "ip_adapters", "ipadapter")));

/** Makes the units those that a picture records, and switches the others off. Returns the names of those and of these. */
export function restore(kind, recorded) {
  const [spare, before] = [rows(kind), active(kind)];
  const used = recorded.map((unit) => {
    const at = spare.findIndex((row) => kept.get(row).model === unit.model);
    const row = at < 0 ? add(kind, unit) : spare.splice(at, 1)[0];
    fill(row, unit);
    return row;
  });
  for (const row of spare) switchOf(row).checked = false;
  $(kind).prepend(...used);
  if (used.length) $(kind).closest("details").open = true;
  changed();
  return spare.filter((row) => before.includes(row)).map((row) => titleOf(kept.get(row)));
}

export function recordedControl({ preprocessor = "none", ...control }) {
  const [module, low, high] = preprocessor.split(":");
  return { ...control, module, low, high };
}

function pictureOf(row, content) {
  const { picture, model } = kept.get(row);
  if (picture) return content(picture);
  if (row.parentElement === $("controls") && fields.use_source.checked) return undefined; // the start image serves
  throw new Unready(`Choose a picture for ${model ?? "the reference"}, or untick it.`, row.firstChild);
}

function controlUnit(row, content) {
  const { model, module, weight, start, end, mode, type, low, high } = unitOf(row);
  return {
    ...{ model, module, weight, image: pictureOf(row, content), guidance_start: start, guidance_end: end },
    ...{ control_mode: Object.keys(MODES).indexOf(mode), control_type: type || undefined, pixel_perfect: true },
    ...(module === "canny" && { threshold_a: low, threshold_b: high }),
  };
}

function adapter(row, content) {
  const { model, weight, start, end } = unitOf(row);
  return { model, image: pictureOf(row, content), weight, start, end };
}

export const request = (content) => ({
  alwayson_scripts: { controlnet: { args: active("controls").map((row) => controlUnit(row, content)) } },
  reference: usual.references ? active("references").map((row) => pictureOf(row, content)) : [],
  ip_adapter: usual.references ? [] : active("references").map((row) => adapter(row, content)),
});

export async function start() {
  onClick("add-control", () => addControl());
  onClick("add-reference", async () => addReference(usual.references ? await chooseFile() : undefined));
  onChange(show);
  for (const kind of KINDS) for (const unit of (await archive.recall(kind)) ?? []) add(kind, unit);
}
