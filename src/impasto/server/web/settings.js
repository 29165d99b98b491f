// The form: its choices, its defaults, and its values.

import { call } from "./api.js";
import { store, stored } from "./archive.js";
import { $, html } from "./dom.js";
import { defaultOf, isInUse, offer, put, valueOf } from "./fields.js";
import { labelOf } from "./messages.js";

export const form = $("settings");
export const fields = form.elements;
export let usual = {}; // the chosen model's own settings, and what it takes
export let info; // the server's limits, and the presets for that model
const STORED = "impasto.settings.1";
const USUAL = ["width", "height", "steps", "cfg_scale", "sampler_name", "scheduler", "guidance", "strength"];

export const named = (root = form) => [...root.querySelectorAll("[name]")];
export const announce = () => form.dispatchEvent(new Event("input"));
export const onChange = (listener) => form.addEventListener("input", listener);
export const set = (name, value) => put(fields[name], value);
export const models = () => [...fields.model.options].map((option) => option.value);
export const inSteps = (side, step = usual.size_step) => Math.max(1, Math.round(side / step)) * step;

/** What the job does with its start image: redraw, upscale or extend. Empty if it has none. */
export const sourceUse = () => (fields.use_source.checked ? fields.source_use.value : "");

/** The values of the fields that are in use. */
export const values = () => Object.fromEntries(named().filter(isInUse).map((field) => [field.name, valueOf(field)]));

export const infoOn = (model, variant = "") => call(`impasto/v1/info?${new URLSearchParams({ model, variant })}`);

/** Reads the server's folders again. */
export async function refreshLists() {
  const names = async (list, key) => (await call(`sdapi/v1/${list}`)).map((each) => each[key]);
  const lists = { "sd-models": "filename", "latent-upscale-modes": "name", upscalers: "name", "sd-vae": "model_name" };
  const [models, latents, upscalers, vaes] = await Promise.all(Object.entries(lists).map((pair) => names(...pair)));
  offer(fields.model, models);
  const enlargers = upscalers.filter((name) => name !== "None"); // which is A1111's other name for Lanczos
  offer(fields.hr_upscaler, ["Automatic", ...latents, ...enlargers]);
  offer($("upscale").elements.upscaler, enlargers);
  offer(fields.vae, ["Automatic", "None", ...vaes]);
}

export async function start() {
  const asked = ["impasto/v1/info", "sdapi/v1/samplers", "sdapi/v1/schedulers"].map((path) => call(path));
  const [first, samplers, schedulers] = await Promise.all([...asked, refreshLists()]);
  const [samplerNames, schedules] = [samplers.map((each) => each.name), schedulers.map((each) => each.label)];
  offer(fields.sampler_name, samplerNames);
  offer(fields.scheduler, schedules);
  offer(fields.hr_sampler_name, ["Use same sampler", ...samplerNames]);
  offer(fields.hr_scheduler, ["Use same scheduler", ...schedules]);
  fields.steps.max = fields.hr_second_pass_steps.max = first.limits.steps;
  fields.batch_size.max = first.limits.batch_size;
  set("model", first.model.name);
  adopt(first);
  await fill(stored(STORED, {}));

  onChange(update);
  fields.model.addEventListener("change", () => lookUp().then(announce));
  fields.variant.addEventListener("change", () => lookUp(fields.variant.value).then(announce));
  fields.sampler_name.addEventListener("input", followSampler);
  for (const side of [fields.width, fields.height]) side.addEventListener("change", () => (snap(side), announce()));
}

const snap = (side) => side.value && (side.value = inSteps(side.value));

/** CFG++ samplers burn the picture at the others' guidance, so one that is still as usual follows the sampler. */
function followSampler() {
  const { cfg_scale, sampler_cfg_scales: own } = usual;
  if ([cfg_scale, ...Object.values(own)].includes(Number(fields.cfg_scale.value))) set("cfg_scale", own[fields.sampler_name.value] ?? cfg_scale);
}

/** Adopts the chosen model. If it does not open, the plan says why. */
async function lookUp(variant = "") {
  const model = fields.model.value;
  const found = await infoOn(model, variant).catch(() => null);
  if (found && model === fields.model.value) adopt(found);
}

/** Sets fields, the model first since the others depend on it. Returns the names of those that could not be set. */
export async function fill({ model = fields.model.value, variant = "", ...rest }) {
  const failed = set("model", model) ? [] : ["model"];
  if (fields.model.value !== usual.name || (variant && variant !== usual.variant)) await lookUp(variant);
  if (variant && variant !== usual.variant) failed.push("variant");
  return [...failed, ...Object.keys(rest).filter((name) => !set(name, rest[name]))];
}

/** Takes a model's usual settings, wherever the last model's have not been changed, and offers only what it has. */
function adopt(found) {
  const { model, limits } = (info = found);
  for (const name of USUAL) {
    if (!usual.name || fields[name].value === String(usual[name] ?? "")) set(name, model[name] ?? "");
  }
  usual = model;
  followSampler();
  for (const side of [fields.width, fields.height]) {
    Object.assign(side, { min: model.size_step, step: model.size_step, max: limits.side });
    snap(side);
  }
  fields.variant.replaceChildren(...model.variants.map((value) => html("option", { value, selected: value === model.variant }, value)));
  $("variant-label").hidden = model.variants.length < 2;
  $("guidance-label").hidden = model.guidance === null;
  for (const each of form.querySelectorAll(".unet")) each.hidden = !model.is_unet;
  fields.clip_skip.parentElement.hidden = model.max_clip_skip < 2;
  fields.clip_skip.max = model.max_clip_skip;
}

/** A closed section says what has been changed in it. */
const changedIn = (section) => named(section).filter((field) => isInUse(field) && valueOf(field) !== defaultOf(field)).map(labelOf).join(", ");

function update() {
  const use = sourceUse();
  const isHires = use ? use === "upscale" : fields.enable_hr.checked;
  const hiresSize = [fields.hr_resize_x.value, fields.hr_resize_y.value].filter(Boolean).join(" × ");
  const offered = {
    ...{ width: !use || use === "redraw", height: !use || use === "redraw", enable_hr: !use, hr_scale: !hiresSize },
    ...{ tile_size: use || isHires, tile_overlap: (use || isHires) && fields.tile_size.value },
    variation_seed: fields.variation_strength.value > 0,
  };
  for (const [name, isOffered] of Object.entries(offered)) fields[name].parentElement.hidden = !isOffered;
  $("hires-section").hidden = Boolean(use) && !isHires;
  $("hires-fields").hidden = !isHires;
  $("hires-state").textContent = isHires ? hiresSize || `${fields.hr_scale.value}×` : "";
  $("freeu-fields").hidden = !(usual.is_unet && fields.use_freeu.checked);
  for (const id of ["extras", "more"]) $(`${id}-state`).textContent = changedIn($(id));
  store(STORED, Object.fromEntries(named().map((field) => [field.name, valueOf(field)])));
}
